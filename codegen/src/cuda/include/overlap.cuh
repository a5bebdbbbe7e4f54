// On Hopper a kernel may start while the one before it still runs, which hides the time that it takes to
// launch. Until it has waited it may read only constants, and it never reads anything else as read-only.

DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Waits, and only then lets the next kernel start, so that no more than two hold a multiprocessor's room.
DEVICE void begin_kernel() {
    wait_for_earlier_kernels();
    asm volatile("griddepcontrol.launch_dependents;");
}
