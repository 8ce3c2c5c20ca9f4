// Seccomp filters that kill the process.
#ifndef FILTER_H
#define FILTER_H

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define LOAD_NUMBER BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_##action)
#define ON(call, action) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), RETURN(action)

// What glibc needs to allocate, fork, print and exit.
#define ALLOW_BARE_MINIMUM                                                                  \
    ON(brk, ALLOW), ON(mmap, ALLOW), ON(munmap, ALLOW), ON(getrandom, ALLOW), ON(clone, ALLOW), \
        ON(set_robust_list, ALLOW), ON(wait4, ALLOW), ON(write, ALLOW), ON(exit_group, ALLOW)

#define PROGRAM(code) (&(struct sock_fprog){sizeof code / sizeof *code, code})

#endif
