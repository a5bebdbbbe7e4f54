// Each matrix kernel multiplies x by its transpose, a 128 by 128 tile to a block of 256 threads.

extern "C" __global__ void register_tiles(const float* x, float* y) {
    __shared__ __align__(16) float tiles[2][8][128];
    int t = threadIdx.x, origin[2] = {int(blockIdx.x) / (SIDE / 128) * 128, int(blockIdx.x) % (SIDE / 128) * 128};
    float sums[8][8] = {};
    for (int depth = 0; depth < SIDE; depth += 8) {
        for (int side = 0; side < 2; side++) {
            float4 part = *(const float4*)(x + (origin[side] + t / 2) * SIDE + depth + t % 2 * 4);
            for (int k = 0; k < 4; k++) tiles[side][t % 2 * 4 + k][t / 2] = (&part.x)[k];
        }
        __syncthreads();
#pragma unroll
        for (int k = 0; k < 8; k++)
            for (int i = 0; i < 8; i++)
                for (int j = 0; j < 8; j++) sums[i][j] += tiles[0][k][t / 16 * 8 + i] * tiles[1][k][t % 16 * 8 + j];
        __syncthreads();
    }
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++) y[(origin[0] + t / 16 * 8 + i) * SIDE + origin[1] + t % 16 * 8 + j] = sums[i][j];
}

extern "C" __global__ void tensor_cores(const short* x, float* y) {
    __shared__ __align__(16) short tiles[2][128][16];
    int t = threadIdx.x, origin[2] = {int(blockIdx.x) / (SIDE / 128) * 128, int(blockIdx.x) % (SIDE / 128) * 128};
    int lane = t % 32, row = t / 64 * 32, column = t / 32 % 2 * 64;
    auto load = [&](int(&fragment)[4], int side, int first) {
        unsigned address = __cvta_generic_to_shared(&tiles[side][first + lane % 16][lane / 16 * 8]);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3]) : "r"(address));
    };
    float sums[2][8][4] = {};
    for (int depth = 0; depth < SIDE; depth += 16) {
        for (int side = 0; side < 2; side++)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         :: "r"((unsigned)__cvta_generic_to_shared(&tiles[side][t / 2][t % 2 * 8])),
                            "l"(x + (origin[side] + t / 2) * SIDE + depth + t % 2 * 8));
        asm volatile("cp.async.wait_all;");
        __syncthreads();
        int a[2][4], b[4][4];
        for (int i = 0; i < 2; i++) load(a[i], 0, row + 16 * i);
        for (int j = 0; j < 4; j++) load(b[j], 1, column + 16 * j);
        for (int i = 0; i < 2; i++)
            for (int j = 0; j < 8; j++)
                asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
                    "{%0, %1, %2, %3};"
                    : "+f"(sums[i][j][0]), "+f"(sums[i][j][1]), "+f"(sums[i][j][2]), "+f"(sums[i][j][3])
                    : "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3]), "r"(b[j / 2][j % 2]), "r"(b[j / 2][j % 2 + 2]));
        __syncthreads();
    }
    y += (origin[0] + row + lane / 4) * SIDE + origin[1] + column + lane % 4 * 2;
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 8; j++)
            for (int k = 0; k < 4; k++) y[(16 * i + k / 2 * 8) * SIDE + 8 * j + k % 2] = sums[i][j][k];
}

extern "C" __global__ void pointwise(const float* x, float* y) {
    int i = blockIdx.x * 256 + threadIdx.x;
    y[i] = x[i] / (1 + expf(-x[i]));
}
