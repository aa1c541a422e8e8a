// What every kernel may use. It has no includes, and compiles under hiprtc and NVRTC. WAVEFRONT is defined above.
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
// Narrow floats are only moved and converted, so their bits will do.
typedef u16 f16;
typedef u16 bf16;

#define INLINE static __device__ inline __attribute__((always_inline))

template <class To, class From> INLINE To bitcast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

// Neighbouring elements that move in one instruction.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

template <int N, class T> INLINE Pack<T, N> load(const T* from) { return *(const Pack<T, N>*)from; }
template <int N, class T> INLINE Pack<T, N> load(const T* from, bool wanted) {
  Pack<T, N> pack = {};
  if (wanted) pack = load<N>(from);
  return pack;
}
template <int N, class T> INLINE void store(T* to, Pack<T, N> pack) { *(Pack<T, N>*)to = pack; }

#ifdef __CUDACC_RTC__
// Without this, each thread copies an argument that is indexed at run time.
#define IN_PLACE __grid_constant__
// ptxas drops the negation when it fuses integer max(max(a, -b), c) into one instruction, for sm_90 and later. A zero
// that it cannot see through keeps negations and extrema apart.
#define HIDDEN_ZERO (__CUDA_ARCH__ >= 900 ? (i32)gridDim.z - 1 : 0)
INLINE u32 swap_word(u32 word, int distance) { return __shfl_xor_sync(~0u, word, distance); }
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }
// A store of 16 bytes that are to leave the cache first.
template <int N, class T> INLINE void stream(T* to, Pack<T, N> pack) {
  const Pack<u32, 4> words = bitcast<Pack<u32, 4>>(pack);
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};"
               :: "l"(to), "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]));
}
INLINE u32 read_atomically(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.cta.u32 %0, [%1];" : "=r"(value) : "l"(word));
  return value;
}
INLINE float from_f16(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE f16 to_f16(float x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
#else
#pragma clang fp contract(off)
#define IN_PLACE
#define HIDDEN_ZERO 0
INLINE u32 swap_word(u32 word, int distance) { return __shfl_xor((int)word, distance, WAVEFRONT); }
INLINE void prefetch(const void*) {}
template <int N, class T> INLINE void stream(T* to, Pack<T, N> pack) { store<N>(to, pack); }
INLINE u32 read_atomically(const u32* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
INLINE float from_f16(f16 x) { return (float)bitcast<_Float16>(x); }
INLINE f16 to_f16(float x) { return bitcast<f16>((_Float16)x); }
#endif

// Every kernel starts with this. From Hopper on, it may be started while the one before still runs (a programmatic
// dependent launch). It waits here, and lets the next be started. No load may move above a return that might be taken.
// Its condition must tell the compiler nothing about HIDDEN_ZERO.
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 900
#define AWAIT_EARLIER_LAUNCHES \
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); \
  if (gridDim.y > 1) return
#else
#define AWAIT_EARLIER_LAUNCHES
#endif

INLINE float from_bf16(bf16 x) { return bitcast<float>((u32)x << 16); }
template <class T> INLINE T maximum(T a, T b) { return a != a || b != b ? a + b : fmax(a, b); }
template <class T> INLINE T minimum(T a, T b) { return a != a || b != b ? a + b : fmin(a, b); }

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
// Converting a pair is four times as quick as converting one, and with a zero below it the result is a float.
INLINE float round_to_bf16(float x) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return bitcast<float>(pair);
}
INLINE u32 to_tf32(float x) {
  u32 word;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
#endif
  return word;
}
INLINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

// Copies 16 bytes, or zeros, to shared memory. `end_copies` closes a group of copies, and `await_copies` waits for
// all but the PENDING last groups of this thread.
INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
INLINE void copy_vector(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared_address(to)), "l"(from), "r"(wanted * 16)
               : "memory");
}
INLINE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
#else
INLINE void copy_vector(void* to, const void* from, bool wanted) {
#ifdef __CUDACC_RTC__
  struct __attribute__((aligned(16), may_alias)) Words { u32 at[4]; } words = {};
#else  // AMD's compiler can leave a structure in scratch memory.
  typedef u32 __attribute__((ext_vector_type(4), may_alias)) Words;
  Words words = {};
#endif
  if (wanted) words = *(const Words*)from;
  *(Words*)to = words;
}
INLINE void end_copies() {}
template <int PENDING> INLINE void await_copies() {}
INLINE float round_to_bf16(float x) {
#ifdef __gfx950__
  return (__bf16)x;
#else
  // Named first, the two are chosen between without a branch.
  const u32 bits = bitcast<u32>(x), quiet = bits | 0x400000, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return bitcast<float>((x != x ? quiet : rounded) & 0xffff0000);
#endif
}
#endif
INLINE bf16 to_bf16(float x) { return bitcast<u32>(round_to_bf16(x)) >> 16; }

// Two narrow floats at once. One rounding gives the same bits as rounding by way of float does.
typedef Pack<u16, 2> Pair;
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 900
#define ON_PAIRS(name, type, operation) INLINE Pair name##_##type(Pair a, Pair b) { \
  Pair c; \
  asm("{ .reg .b32 a, b; mov.b32 a, {%2, %3}; mov.b32 b, {%4, %5}; " #name ".rn." #type "x2 a, a, b; " \
      "mov.b32 {%0, %1}, a; }" : "=h"(c.at[0]), "=h"(c.at[1]) : "h"(a.at[0]), "h"(a.at[1]), "h"(b.at[0]), "h"(b.at[1])); \
  return c; }
#define NARROW_PAIR(type) INLINE Pair pair_of_##type(float a, float b) { \
  Pair c; \
  asm("{ .reg .b32 a; cvt.rn." #type "x2.f32 a, %3, %2; mov.b32 {%0, %1}, a; }" \
      : "=h"(c.at[0]), "=h"(c.at[1]) : "f"(a), "f"(b)); \
  return c; } \
INLINE Pair fma_##type(Pair a, Pair b, Pair c) { \
  u32 word; \
  asm("fma.rn." #type "x2 %0, %1, %2, %3;" : "=r"(word) : "r"(bitcast<u32>(a)), "r"(bitcast<u32>(b)), "r"(bitcast<u32>(c))); \
  return bitcast<Pair>(word); }
#else
#define ON_PAIRS(name, type, operation) INLINE Pair name##_##type(Pair a, Pair b) { \
  return pair_of_##type(from_##type(a.at[0]) operation from_##type(b.at[0]), \
                        from_##type(a.at[1]) operation from_##type(b.at[1])); }
#define NARROW_PAIR(type) INLINE Pair pair_of_##type(float a, float b) { return {{to_##type(a), to_##type(b)}}; } \
INLINE Pair fma_##type(Pair a, Pair b, Pair c) { \
  return pair_of_##type(fmaf(from_##type(a.at[0]), from_##type(b.at[0]), from_##type(c.at[0])), \
                        fmaf(from_##type(a.at[1]), from_##type(b.at[1]), from_##type(c.at[1]))); }
#endif
#define PAIRS_OF(type) NARROW_PAIR(type) ON_PAIRS(add, type, +) ON_PAIRS(sub, type, -) ON_PAIRS(mul, type, *)
PAIRS_OF(f16)
PAIRS_OF(bf16)

#ifdef __CUDACC_RTC__
// Within two units in the last place, and zero below the normal numbers.
INLINE float quick_exp2f(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float quick_inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
#else
INLINE float quick_exp2f(float x) { return __builtin_amdgcn_exp2f(x); }
INLINE float quick_inverse(float x) { return __builtin_amdgcn_rcpf(x); }
#endif
// Correctly rounded, given the rounded inverse, unless the remainder underflows (Brisebarre, Muller and Raina, 2004).
INLINE float divide_by_constant(float a, float b, float inverse) {
  const float rough = a * inverse, remainder = fmaf(-b, rough, a);
  return fabsf(remainder) > 0 && (fabsf(b) > 1 || fabsf(rough) <= 3.40282347e38f) ? fmaf(remainder, inverse, rough) : rough;
}
// The quarter keeps the inverse among the normal numbers.
INLINE float logisticf(float x) { return 0.25f * quick_inverse(fmaf(expf(-x), 0.25f, 0.25f)); }

// These are for results that are rounded to narrow floats. Their relative error is below 2e-5, and mostly below 2e-6.
INLINE float quick_logisticf(float x) { return 0.25f * quick_inverse(0.25f + quick_exp2f(fmaf(x, -1.44269504f, -2))); }
// Squaring reaches the denormal numbers.
INLINE float quick_expf(float x) { x = quick_exp2f(x * 0.72134752f); return x * x; }
INLINE float quick_erfcf(float x) {
  const float t = quick_inverse(fmaf(fabsf(x), 0.5f, 1)), u = t - 1;
  const float high = fmaf(fmaf(fmaf(0.0882650316f, u, 0.172841191f), u, -0.0707882941f), u, -0.20803833f);
  const float tail = t * fmaf(fmaf(fmaf(high, u, 0.486375868f), u, 1.25672185f), u, 1) * quick_expf(x * -x);
  return x < 0 ? 2 - tail : tail;
}

#ifdef __CUDACC_RTC__
template <int N> static __device__ __noinline__ Pack<float, N> divide_slowly(Pack<float, N> a, Pack<float, N> b) {
#pragma unroll
  for (int lane = 0; lane < N; lane++) a.at[lane] /= b.at[lane];
  return a;
}
// Correctly rounded, by a refined reciprocal and one correction. Unlike NVIDIA's own division it shares the work
// on a common divisor, branches once for all lanes, and is no slower for a zero dividend, as in a masked softmax.
template <int N> INLINE Pack<float, N> divide(Pack<float, N> dividends, Pack<float, N> divisors) {
  Pack<float, N> quotients;
  bool in_range = true;
#pragma unroll
  for (int lane = 0; lane < N; lane++) {
    const float a = dividends.at[lane], b = divisors.at[lane];
    float inverse = quick_inverse(b);
    inverse = fmaf(inverse, fmaf(-b, inverse, 1.0f), inverse);
    const float rough = a * inverse;
    quotients.at[lane] = copysignf(fmaf(inverse, fmaf(-b, rough, a), rough), rough);
    in_range &= (fabsf(quotients.at[lane]) < 1e38f) & ((fminf(fabsf(a), fabsf(rough)) > 1e-30f) | (a == 0));
  }
  if (__builtin_expect(!in_range, 0)) quotients = divide_slowly(dividends, divisors);
  return quotients;
}

template <int N> static __device__ __noinline__ Pack<float, N> square_root_slowly(Pack<float, N> x) {
#pragma unroll
  for (int lane = 0; lane < N; lane++) x.at[lane] = sqrtf(x.at[lane]);
  return x;
}
// Correctly rounded too, by one step of Newton's method, and likewise with one branch and no detour for zero.
template <int N> INLINE Pack<float, N> square_root(Pack<float, N> squares) {
  Pack<float, N> roots;
  bool in_range = true;
#pragma unroll
  for (int lane = 0; lane < N; lane++) {
    const float x = squares.at[lane];
    float inverse = fmaxf(x, 1e-30f);
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    const float rough = x * inverse;
    roots.at[lane] = fmaf(fmaf(-rough, rough, x), 0.5f * inverse, rough);
    in_range &= (bitcast<u32>(x) - bitcast<u32>(1e-30f) < 0x7f800000 - bitcast<u32>(1e-30f)) | !bitcast<u32>(x);
  }
  if (__builtin_expect(!in_range, 0)) roots = square_root_slowly(squares);
  return roots;
}

static __device__ __noinline__ float sine_slowly(float x, int quarters) { return quarters ? cosf(x) : sinf(x); }
// sin(x + quarters * pi / 2), within 1.6 units in the last place. Unlike NVIDIA's own it shares all the work between a
// sine and a cosine, and does not repeat the long code for huge arguments at each use.
INLINE float sine(float x, int quarters) {
  const float shifted = fmaf(x, 0.636619772f, 12582912), turns = shifted - 12582912;
  const float r = fmaf(turns, -5.39030295e-15f, fmaf(turns, -7.54978942e-8f, fmaf(turns, -1.57079625f, x))), u = r * r;
  const float odd = fmaf(fmaf(fmaf(-1.95108383e-4f, u, 8.33213143e-3f), u, -0.166666538f), fmaf(u, r, 0), r);
  const float even = fmaf(fmaf(fmaf(fmaf(2.44312032e-5f, u, -1.3887306e-3f), u, 4.16666456e-2f), u, -0.5f), u, 1);
  const u32 quadrant = bitcast<u32>(shifted) + quarters;
  float y = bitcast<float>(bitcast<u32>(quadrant & 1 ? even : odd) ^ quadrant >> 1 << 31);
  if (__builtin_expect(fabsf(x) > 4e4f, 0)) y = sine_slowly(x, quarters);
  return y;
}

// Two to the power of y * log2 |x|, with the logarithm and the product each as a sum of two floats. NaN if that is
// near an end of the range.
INLINE float power_of_magnitude(float x, float y) {
  const u32 bits = bitcast<u32>(x) & 0x7fffffff, scale = (bits - bitcast<u32>(0.707106769f)) & 0xff800000;
  const float whole = (float)((i32)scale >> 23), f = bitcast<float>(bits - scale) - 1;
  // log(1 + f) = 2 atanh(u / 2)
  const float inverse = quick_inverse(f + 2), u = (f + f) * inverse, v = u * u;
  const float u_low = fmaf(-u, f, 2 * (f - u)) * inverse;
  const float series = fmaf(fmaf(fmaf(4.60600946e-4f, v, 2.22947495e-3f), v, 1.25001045e-2f), v, 8.33333284e-2f);
  const float rest = fmaf(fmaf(series, u, 0.25f * u_low), v, u_low), rough = fmaf(u, 1.44269502f, whole);
  const float missing = fmaf(rest, 1.44269502f, fmaf(u, 1.92596299e-8f, fmaf(u, 1.44269502f, whole - rough)));
  const float high = rough + missing, low = missing - (high - rough);
  const float shifted = fmaf(y, high, 12582912), n = shifted - 12582912, r = fmaf(y, low, fmaf(y, high, -n));
  const float upper = fmaf(fmaf(fmaf(1.53533605e-4f, r, 1.3398875e-3f), r, 9.61843692e-3f), r, 5.55033237e-2f);
  const float mantissa = fmaf(fmaf(fmaf(upper, r, 0.240226477f), r, 0.693147182f), r, 1);
  const bool in_range = (fabsf(whole) < 126) & (fabsf(n) < 126);
  return bitcast<float>(in_range ? bitcast<u32>(mantissa) + (bitcast<u32>(shifted) << 23) : 0x7fffffff);
}
template <int N>
static __device__ __noinline__ Pack<float, N> power_slowly(Pack<float, N> x, Pack<float, N> y, Pack<float, N> powers) {
#pragma unroll
  for (int lane = 0; lane < N; lane++) {
    const float a = x.at[lane], b = y.at[lane], magnitude = a == 0 && b > 0 ? 0 : powers.at[lane];
    const bool is_whole = b == rintf(b), is_odd = is_whole && 0.5f * b != rintf(0.5f * b);
    powers.at[lane] = is_odd ? copysignf(magnitude, a) : magnitude;
    if (magnitude != magnitude || (a < 0 && !is_whole)) powers.at[lane] = powf(a, b);
  }
  return powers;
}
// Within four units in the last place, as NVIDIA's own is, but shorter and with one branch for all lanes.
template <int N> INLINE Pack<float, N> power(Pack<float, N> bases, Pack<float, N> exponents) {
  Pack<float, N> powers;
  bool are_right = true;
#pragma unroll
  for (int lane = 0; lane < N; lane++) {
    powers.at[lane] = power_of_magnitude(bases.at[lane], exponents.at[lane]);
    are_right &= (bases.at[lane] > 0) & (powers.at[lane] > 0);
  }
  if (__builtin_expect(!are_right, 0)) powers = power_slowly(bases, exponents, powers);
  return powers;
}
#else
template <int N> INLINE Pack<float, N> power(Pack<float, N> bases, Pack<float, N> exponents) {
#pragma unroll
  for (int lane = 0; lane < N; lane++) bases.at[lane] = powf(bases.at[lane], exponents.at[lane]);
  return bases;
}
template <int N> INLINE Pack<float, N> square_root(Pack<float, N> squares) {
#pragma unroll
  for (int lane = 0; lane < N; lane++) squares.at[lane] = sqrtf(squares.at[lane]);
  return squares;
}
INLINE float sine(float x, int quarters) { return quarters ? cosf(x) : sinf(x); }
template <int N> INLINE Pack<float, N> divide(Pack<float, N> dividends, Pack<float, N> divisors) {
#pragma unroll
  for (int lane = 0; lane < N; lane++) dividends.at[lane] /= divisors.at[lane];
  return dividends;
}
#endif

// The value that the lane `distance` away holds, by exclusive or. The whole wavefront must call this.
template <class T> INLINE T swap_lanes(T value, int distance) { return (T)swap_word((u32)value, distance); }
INLINE u64 swap_lanes(u64 value, int distance) {
  return (u64)swap_word(value >> 32, distance) << 32 | swap_word((u32)value, distance);
}
INLINE i64 swap_lanes(i64 value, int distance) { return swap_lanes((u64)value, distance); }
INLINE float swap_lanes(float value, int distance) { return bitcast<float>(swap_word(bitcast<u32>(value), distance)); }
INLINE double swap_lanes(double value, int distance) {
  return bitcast<double>(swap_lanes(bitcast<u64>(value), distance));
}

// Folds a value over each COUNT threads that are STRIDE apart, and gives all of them the same bits.
// A team that is wider than a wavefront goes on with `publish`, a barrier and `collect`.
template <int STRIDE, int COUNT> struct Team {
  static const int SPAN = STRIDE * COUNT, PART = STRIDE > WAVEFRONT ? STRIDE : WAVEFRONT;

  template <class T, class Fold> INLINE T in_wavefront(T value, Fold fold) {
#pragma unroll
    for (int distance = STRIDE; distance < SPAN && distance < WAVEFRONT; distance *= 2)
      value = fold(value, swap_lanes(value, distance));
    return value;
  }
  // A barrier for at least this team.
  INLINE void meet() {
#ifdef __CUDACC_RTC__
    asm volatile("bar.sync %0, %1;" :: "r"(1 + threadIdx.x / SPAN), "n"(SPAN) : "memory");
#else
    __syncthreads();
#endif
  }
  template <class T> INLINE void publish(T* parts, T value) {
    if (threadIdx.x % PART < STRIDE) parts[threadIdx.x / PART * STRIDE + threadIdx.x % STRIDE] = value;
  }
  template <class T, class Fold> INLINE T collect(const T* parts, Fold fold) {
    parts += threadIdx.x / SPAN * (SPAN / PART) * STRIDE + threadIdx.x % STRIDE;
    const int PARTS = SPAN / PART;
    if (STRIDE == 1 && PARTS > 8) return Team<1, PARTS>::in_wavefront(parts[threadIdx.x % PARTS], fold);
    T value = parts[0];
#pragma unroll 8
    for (int part = 1; part < PARTS; part++) value = fold(value, parts[part * STRIDE]);
    return value;
  }
};

template <class Bits, class T, class Fold> INLINE void fold_atomically(T* into, T value, Fold fold) {
  Bits seen = *(volatile Bits*)into, expected;
  do {
    expected = seen;
    const Bits folded = bitcast<Bits>((T)fold(bitcast<T>(expected), value));
    if (folded != expected) seen = atomicCAS((Bits*)into, expected, folded);
  } while (seen != expected);
}

// Whether an entry of a cache in shared memory is that of `key`. One that has no owner yet becomes so.
INLINE bool claim(u32* owner, u32 key) {
  const u32 found = read_atomically(owner);
  if (found != ~0u) return found == key;
  const u32 winner = atomicCAS(owner, ~0u, key);
  return winner == ~0u || winner == key;
}

// Takes `weight * exp(logit)` into a sum that is scaled by `exp(-peak)`, the peak being that of the logits before.
template <class T> INLINE T add_online(T sum, T peak, T logit, T weight) {
  const T ratio = logit == peak ? 1 : exp(-fabs(logit - peak));
  return logit > peak ? sum * ratio + weight : sum + weight * ratio;
}
