/* What a program that was compiled for the host exports, as `double_kernel`. */
#ifndef DOUBLE_KERNEL_H
#define DOUBLE_KERNEL_H

typedef struct scheduler {
    unsigned thread, group, groups;
    void (*sync_group)(void);
    unsigned (*shuffle)(unsigned value, int lane);
} scheduler;

struct kernel {
    void (*run)(const scheduler *s, const char *packed);
    unsigned long parameter_bytes;
    int launch_bound;
    char *shared_begin, *shared_end;
};

#endif
