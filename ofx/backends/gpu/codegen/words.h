// What kernels of the tile IR use: memory as 32-bit words, and one function for each `MatrixInstruction`.
template <int N> struct __attribute__((may_alias)) alignas(N < 4 ? 4 * N : 16) Words { u32 at[N]; };

template <int N> INLINE Words<N> load_words(const void* from, bool wanted = true) {
  Words<N> words = {};
  if (wanted) words = *(const Words<N>*)from;
  return words;
}
INLINE u32 join(u16 low, u16 high) { return bitcast<u32>(Pair{{low, high}}); }

// Whether the host has cancelled the kernel, the same for all threads of the block.
INLINE bool is_cancelled(const volatile u8* flag, u8* verdict) {
  __syncthreads();
  if (threadIdx.x == 0) *verdict = *flag;
  __syncthreads();
  return *verdict;
}

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
// For weights that are read once. They stay out of the processor's cache, and come to the shared one in whole lines.
#define STREAM(vector, registers, ...) \
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B" vector ".b32 " registers : __VA_ARGS__ : "l"(from))
template <int N> INLINE Words<N> stream_words(const void* from, bool wanted = true) {
  Words<N> words = {};
  u32* const at = words.at;
  if (!wanted) return words;
  if constexpr (N == 1) STREAM("", "%0, [%1];", "=r"(at[0]));
  if constexpr (N == 2) STREAM(".v2", "{%0, %1}, [%2];", "=r"(at[0]), "=r"(at[1]));
  if constexpr (N == 4) STREAM(".v4", "{%0, %1, %2, %3}, [%4];", "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3]));
  return words;
}
#else
#define stream_words load_words
#endif

#ifdef __CUDACC_RTC__
// Each hexadecimal digit of `choice` picks a byte of the result from the eight of `low` and `high`.
INLINE u32 permute(u32 low, u32 high, u32 choice) { return __byte_perm(low, high, choice); }
// `word & mask ^ bits`, which with two constants would otherwise be two instructions.
INLINE u32 masked(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}
#if __CUDA_ARCH__ >= 800
#define MMA_SYNC(name, Sum, kind, shape, types) INLINE void name(Sum* d, Words<4> a, Words<2> b) { \
  asm("mma.sync.aligned." shape ".row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3]) \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1])); }
MMA_SYNC(mma_f16, float, "+f", "m16n8k16", "f32.f16.f16.f32")
MMA_SYNC(mma_bf16, float, "+f", "m16n8k16", "f32.bf16.bf16.f32")
MMA_SYNC(mma_tf32, float, "+f", "m16n8k8", "f32.tf32.tf32.f32")
MMA_SYNC(mma_i8, i32, "+r", "m16n8k32", "s32.s8.s8.s32")
#endif

#else
INLINE u32 permute(u32 low, u32 high, u32 choice) {
  return __builtin_amdgcn_perm(high, low, choice & 7 | (choice & 0x70) << 4 | (choice & 0x700) << 8 | (choice & 0x7000) << 12);
}
INLINE u32 masked(u32 word, u32 mask, u32 bits) { return word & mask ^ bits; }
// A lane has sums from one line of AMD's second operand, so that is our left one. Being templates, these are
// compiled only on the cards that use them.
template <class T, int N> using Several = T __attribute__((ext_vector_type(N)));
#define ON_MATRIX_CORES(name, Sum, SUMS, ...) template <int N> INLINE void name(Sum* sums, Words<N> left, Words<N> right) { \
  Several<Sum, SUMS> d; \
  _Pragma("unroll") for (int at = 0; at < SUMS; at++) d[at] = sums[at]; \
  __VA_ARGS__; \
  _Pragma("unroll") for (int at = 0; at < SUMS; at++) sums[at] = d[at]; }
#define AS_MANY(T, words) __builtin_bit_cast(Several<T, 4 * N / sizeof(T)>, words)
#define AS_ONE(T, words) __builtin_bit_cast(T, words)
#define BOTH(AS, T) AS(T, right), AS(T, left), d
// AMD calls the 8-bit floats fp8 and bf8. Our names end in the formats of the left and the right operand.
#define EACH_PAIR_OF_FORMATS(DEFINE) \
  DEFINE(E4M3_E4M3, fp8_fp8) DEFINE(E4M3_E5M2, bf8_fp8) DEFINE(E5M2_E4M3, fp8_bf8) DEFINE(E5M2_E5M2, bf8_bf8)
#if defined(__GFX9__)
#define MFMA_F8(ours, theirs) \
  ON_MATRIX_CORES(mfma_f8_##ours, float, 4, d = __builtin_amdgcn_mfma_f32_16x16x32_##theirs(BOTH(AS_ONE, long), 0, 0, 0))
EACH_PAIR_OF_FORMATS(MFMA_F8)
#if defined(__gfx950__)
ON_MATRIX_CORES(mfma_f16, float, 4, d = __builtin_amdgcn_mfma_f32_16x16x32_f16(BOTH(AS_MANY, _Float16), 0, 0, 0))
#elif defined(__gfx90a__)
// Its float16 instruction takes subnormal numbers for zero, and the float32 one does not.
ON_MATRIX_CORES(mfma_f16, float, 4, _Pragma("unroll") for (int at = 0; at < 4; at++)
  d = __builtin_amdgcn_mfma_f32_16x16x4f32(AS_MANY(_Float16, right)[at], AS_MANY(_Float16, left)[at], d, 0, 0, 0))
#else
ON_MATRIX_CORES(mfma_f16, float, 4, d = __builtin_amdgcn_mfma_f32_16x16x16f16(BOTH(AS_MANY, _Float16), 0, 0, 0))
#endif
#if defined(__gfx950__)
ON_MATRIX_CORES(mfma_bf16, float, 4, d = __builtin_amdgcn_mfma_f32_16x16x32_bf16(BOTH(AS_MANY, __bf16), 0, 0, 0))
#else
ON_MATRIX_CORES(mfma_bf16, float, 4, d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(BOTH(AS_MANY, short), 0, 0, 0))
#endif
ON_MATRIX_CORES(mfma_f32, float, 4, d = __builtin_amdgcn_mfma_f32_16x16x4f32(BOTH(AS_ONE, float), 0, 0, 0))
ON_MATRIX_CORES(mfma_i8, i32, 4,
  if constexpr (N == 1) d = __builtin_amdgcn_mfma_i32_16x16x16i8(BOTH(AS_ONE, int), 0, 0, 0);
  else d = __builtin_amdgcn_mfma_i32_16x16x32_i8(BOTH(AS_ONE, long), 0, 0, 0))
#elif defined(__GFX11__)
ON_MATRIX_CORES(wmma_f16, float, 8, d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(BOTH(AS_MANY, _Float16)))
ON_MATRIX_CORES(wmma_bf16, float, 8, d = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(BOTH(AS_MANY, short)))
ON_MATRIX_CORES(wmma_i8, i32, 8,
  d = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, AS_MANY(int, right), true, AS_MANY(int, left), d, false))
#elif defined(__GFX12__)
#define WMMA_F8(ours, theirs) \
  ON_MATRIX_CORES(wmma_f8_##ours, float, 8, d = __builtin_amdgcn_wmma_f32_16x16x16_##theirs##_w32_gfx12(BOTH(AS_MANY, int)))
EACH_PAIR_OF_FORMATS(WMMA_F8)
ON_MATRIX_CORES(wmma_f16, float, 8, d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(BOTH(AS_MANY, _Float16)))
ON_MATRIX_CORES(wmma_bf16, float, 8, d = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(BOTH(AS_MANY, short)))
ON_MATRIX_CORES(wmma_i8, i32, 8,
  d = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, AS_MANY(int, right), true, AS_MANY(int, left), d, false))
#endif
#endif
