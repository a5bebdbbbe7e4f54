// One graph's fused kernels, made by fusegraph. It includes nothing, and compiles with nvcc or NVRTC as C++17.
// The templates that all graphs share come first. The kernels are at the end, from the first `// Fuses:` on.

// A kernel names all of its coordinates, whether or not it uses them.
#pragma nv_diag_suppress declared_but_not_referenced

