/* The files that --persist writes: putting them back, and using them at boot. */
#ifndef MORI_SETUP_BOOT_H
#define MORI_SETUP_BOOT_H

#include "cli/setup/journal.h"

#define MORI_UNIT_NAME "mori-setup.service"
#define MORI_UNIT "/etc/systemd/system/" MORI_UNIT_NAME
#define MORI_UNIT_LINK "/etc/systemd/system/multi-user.target.wants/" MORI_UNIT_NAME
/* A copy, since a home folder may not be mounted at boot, and a site's class may have no file. */
#define MORI_BOOT_PROFILE MORI_STORE "/boot.conf"
/* Each NIC's whole QoS, for what a profile cannot say, such as a second lossless priority. */
#define MORI_BOOT_QOS MORI_STORE "/boot.json"

/** mori_boot_files() - new JSON: the files as they are now, for a journal */
json_t *mori_boot_files(const struct mori_setup *setup);
bool mori_boot_files_are_whole(const json_t *files);

/* These are false after a printed failure. With an empty object, all the files are removed. */
bool mori_boot_restore_files(const struct mori_setup *setup, const json_t *files);
bool mori_boot_enable(const struct mori_setup *setup);

/** mori_boot_save_qos() - save the QoS that the NICs have now, to go with @profile */
bool mori_boot_save_qos(const struct mori_setup *setup, const json_t *profile);

/** mori_boot_recognise() - set @setup's at_boot and saved, if its profile is the boot unit's */
void mori_boot_recognise(struct mori_setup *setup);

/**
 * mori_boot_replay() - put @nic's QoS from @saved, which may be NULL, into @settings
 * @desired: is told to keep a DCQCN that the site has tuned
 * Return: false if there is none, or it would remove something that the NIC has gained since.
 */
bool mori_boot_replay(json_t *saved, const struct mori_vendor_nic *nic,
		      struct mori_desired *desired, json_t *settings);

#endif
