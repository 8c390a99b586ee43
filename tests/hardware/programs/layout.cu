// A kernel whose parameter layout is known: 4 bytes at 0, 8 at 8 and 12 at 16.
extern "C" __global__ void layout(int index, float* data, float3 value) { data[index] = value.x + value.y + value.z; }
