/*
 * For LD_AUDIT. The NIC model's doorbell page is plain memory, which NVIDIA's driver refuses to
 * register as a device's. This takes that flag away.
 */
#include <link.h>
#include <string.h>

#define CU_MEMHOSTREGISTER_IOMEMORY 4

typedef int host_register(void *pages, size_t size, unsigned flags);

static host_register *drivers;

static int register_as_memory(void *pages, size_t size, unsigned flags)
{
	return drivers(pages, size, flags & ~CU_MEMHOSTREGISTER_IOMEMORY);
}

/* NOLINTBEGIN(readability-non-const-parameter,performance-no-int-to-ptr): link.h declares these */
unsigned la_version(unsigned version)
{
	return version;
}

unsigned la_objopen(struct link_map *map, Lmid_t list __attribute__((unused)),
		    uintptr_t *cookie __attribute__((unused)))
{
	return strstr(map->l_name, "libcuda.so") ? LA_FLG_BINDTO : LA_FLG_BINDFROM;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index __attribute__((unused)),
		       uintptr_t *from __attribute__((unused)),
		       uintptr_t *to __attribute__((unused)),
		       unsigned *flags __attribute__((unused)), const char *name)
{
	if (strcmp(name, "cuMemHostRegister_v2"))
		return symbol->st_value;
	drivers = (host_register *)symbol->st_value;
	return (uintptr_t)register_as_memory;
}
/* NOLINTEND(readability-non-const-parameter,performance-no-int-to-ptr) */
