/* What the process shares across fork(). State that a child can use is guarded by the process lock.
 * State that it cannot, such as threads and drivers, records the epoch, and keeps its own locks:
 * a child rebuilds or refuses it before taking any of them. */
#pragma once

/* A number that changes in the child at each fork(). */
unsigned bv_fork_epoch(void);

/* For short sections. fork() waits for it, so a child finds it free, and what it guards whole. */
void bv_lock_process(void);
void bv_unlock_process(void);
