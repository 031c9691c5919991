// DALI and nvImageCodec carry their own copies of the runtime, which preloading does not replace.
// Their symbol tables say where those functions are, so each is made to jump here, in memory only.
#include "sim.h"

#include <elf.h>
#include <sys/stat.h>

static void redirect(unsigned char *function, void *replacement) {
  unsigned char jump[14] = {0xff, 0x25};  // x86-64: jump to the address that follows
  memcpy(jump + 6, &replacement, sizeof replacement);
  unsigned char *page = function - (size_t)function % PAGE;
  size_t size = function + sizeof jump - page;
  mprotect(page, size, PROT_READ | PROT_WRITE | PROT_EXEC);
  memcpy(function, jump, sizeof jump);  // it fits: the functions are aligned to 16 bytes
  mprotect(page, size, PROT_READ | PROT_EXEC);
}

static void *replacement_for(const char *name) {
  if (strncmp(name, "cuda", 4) && strncmp(name, "__cuda", 6))
    return NULL;
  char plain[128];
  snprintf(plain, sizeof plain, "%s", name);
  char *suffix = strstr(plain, "_pt");  // the variants for a default stream per thread
  if (suffix)
    *suffix = 0;
  Dl_info ours, its;
  void *function = dlsym(RTLD_DEFAULT, plain);
  dladdr(replacement_for, &ours);
  return function && dladdr(function, &its) && its.dli_fbase == ours.dli_fbase ? function : NULL;
}

static void redirect_runtime_of(const char *path, unsigned char *base) {
  struct stat status;
  int file = open(path, O_RDONLY);
  if (fstat(file, &status))
    return;
  char *image = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  Elf64_Ehdr *header = (void *)image;
  Elf64_Shdr *sections = (void *)(image + header->e_shoff);
  for (Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
    if (section->sh_type != SHT_SYMTAB)
      continue;
    char *names = image + sections[section->sh_link].sh_offset;
    Elf64_Sym *symbols = (void *)(image + section->sh_offset);
    for (size_t i = 0; i < section->sh_size / sizeof *symbols; i++) {
      if (symbols[i].st_info != ELF64_ST_INFO(STB_LOCAL, STT_FUNC))
        continue;
      void *replacement = replacement_for(names + symbols[i].st_name);
      if (replacement)
        redirect(base + symbols[i].st_value, replacement);
    }
  }
  munmap(image, status.st_size);
}

// Every library calls this profiling hook, if it exists, just before its constructors run.
void __gmon_start__(void) {
  Dl_info caller;
  if (getenv("CUDA_SIM_NO_DALI"))  // its own runtime then finds no driver that suits it
    return;
  if (!dladdr(__builtin_return_address(0), &caller))
    return;
  if (strstr(caller.dli_fname, "/dali/") || strstr(caller.dli_fname, "/nvimgcodec/"))
    redirect_runtime_of(caller.dli_fname, caller.dli_fbase);
}
