#include "cli/rules/class.h"

struct mori_choice mori_class_of_case(const struct mori_case *c)
{
	struct mori_choice choice;

	if (json_object_get(c->memo, "class_node") == c->node &&
	    mori_from_hex(mori_json_text(c->memo, "class", NULL), &choice, sizeof(choice)))
		return choice;
	choice = mori_class_choose(mori_fact(c->run->facts, RUN_PROFILE), c->node);
	json_object_set(c->memo, "class_node", c->node);
	json_object_set_new(c->memo, "class", mori_json_new_hex(&choice, sizeof(choice)));
	return choice;
}

bool mori_roce_class_in_use(const struct mori_case *c, const struct mori_qos *qos,
			    struct mori_roce_class *roce)
{
	struct mori_choice choice = mori_class_of_case(c);

	if (!choice.found || !mori_roce_class_is_carried(qos, choice.roce))
		choice = mori_class_of_nic(c->nic);
	*roce = choice.roce;
	return choice.found;
}

bool mori_setting_known(struct mori_case *c, enum mori_fact fact, const char *what, bool read)
{
	const char *fix = json_string_value(json_object_get(mori_fact_stored(c->nic, fact), "fix"));

	switch (mori_view_of(c->nic)) {
	case MORI_VIEW_INFINIBAND:
		mori_skip(c, "native InfiniBand is lossless without PFC and DCQCN");
		return false;
	case MORI_VIEW_SOFTWARE:
		mori_skip(c, "a software device has no QoS or DCQCN");
		return false;
	case MORI_VIEW_VIRTUAL:
		mori_unknown(c, "a virtual function (VF) cannot see its port's QoS or DCQCN, so SL "
				"and TC come from the environment");
		mori_fix(c, "run mori check on the host");
		return false;
	case MORI_VIEW_NO_PLUGIN:
		mori_unknown(c, "mori cannot read the QoS or DCQCN of this vendor's NICs");
		return false;
	case MORI_VIEW_PLUGIN:
		break;
	}
	if (read)
		return true;
	mori_unknown(c, "%s is unknown: %s", what,
		     mori_fact(c->nic, fact) ? "the snapshot is damaged there"
					     : mori_fact_why(c->nic, fact));
	mori_note_unread(c, c->nic, fact);
	if (fix)
		mori_fix(c, "%s", fix);
	return false;
}
