// A qemu plugin that prints how many instructions a guest thread runs from getppid() to getsid().
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

enum { START_SYSCALL = 173, STOP_SYSCALL = 156 };  // aarch64's getppid and getsid

// Version 1 of the plugin API, for which Debian 12 has no header.
int qemu_plugin_version = 1;
size_t qemu_plugin_tb_n_insns(const void *block);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void *callback, int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void *callback);

static _Thread_local uint64_t instruction_count;

static void count_block(unsigned cpu, void *length) { instruction_count += (uintptr_t)length; }

static void instrument_block(uint64_t id, void *block) {
    void *length = (void *)qemu_plugin_tb_n_insns(block);
    qemu_plugin_register_vcpu_tb_exec_cb(block, count_block, 0, length);
}

static void handle_syscall(uint64_t id, unsigned cpu, int64_t number) {
    if (number == START_SYSCALL) instruction_count = 0;
    if (number == STOP_SYSCALL) dprintf(STDOUT_FILENO, "%" PRIu64 "\n", instruction_count);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, instrument_block);
    qemu_plugin_register_vcpu_syscall_cb(id, handle_syscall);
    return 0;
}
