// Programmatic dependent launch (PDL): on Hopper a kernel may start while the one before it still runs, which
// hides launch latency. Before its wait it may read only constants, and it uses no read-only loads for the
// rest.

DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Waits, and only then lets the next kernel launch, so that at most two kernels share an SM.
DEVICE void pdl_begin() {
    pdl_wait();
    asm volatile("griddepcontrol.launch_dependents;");
}
