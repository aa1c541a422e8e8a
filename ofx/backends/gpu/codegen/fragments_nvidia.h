// The fragments of fragments.h on mma.sync, from Ampere on, and on wgmma if WARP_GROUPS. Layouts are the PTX ISA's.
const int RUN = 2, LINES_PER_LANE = 2;
INLINE int slot_of(int at) { return at / 2 % 2; }
INLINE int line_of(int slot) { return lane_number() / 4 + slot * 8; }
INLINE int place_of(int at) { return lane_number() % 4 * 2 + at % 2 + at / 4 * 8; }
#define SCALE_LINES(sums, factors) EACH(at, SHARE) sums.at[at] *= factors[slot_of(at)]
template <int M, int N> INLINE void settle(Sums (&)[M][N]) {}

template <class T, class Fold> INLINE T across_line(T value, Fold fold) { return Team<1, 4>::in_wavefront(value, fold); }

template <int PENDING> INLINE void await_tiles() {
  await_copies<PENDING>();
  if constexpr (WARP_GROUPS) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

// Laid out as sums are. For TensorFloat-32 that permutes the depth, but alike in both operands.
template <Format F> const bool IS_WIDE = F == F32 || F == SPLIT;
template <Format F> struct Fragment { u32 at[IS_WIDE<F> ? 8 : 4]; };
// The parts add up to half of a factor, so that neither a high part nor a product of two is rounded up to infinity.
template <> struct Fragment<SPLIT> { Fragment<F32> high, low; };

template <Format F> INLINE Fragment<F> narrow(const Sums& sums) {
  Fragment<F> made;
  if constexpr (F == SPLIT) {
    EACH(i, 8) {
      // The instruction cuts the low part itself.
      made.high.at[i] = to_tf32(sums.at[i] * 0.5f);
      made.low.at[i] = bitcast<u32>(fmaf(sums.at[i], 0.5f, -bitcast<float>(made.high.at[i])));
    }
  } else if constexpr (F == F32) {
    EACH(i, 8) made.at[i] = to_tf32(sums.at[i]);
  } else if constexpr (F == F16) {
    EACH(i, 4) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(made.at[i]) : "f"(sums.at[2 * i + 1]), "f"(sums.at[2 * i]));
  } else {
    EACH(i, 4) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(made.at[i]) : "f"(sums.at[2 * i + 1]), "f"(sums.at[2 * i]));
  }
  return made;
}

// The square from `line` and `depth`. A tile that is TURNED has its lines along the depth.
template <bool TURNED, Format F, int LINES, int WIDTH>
INLINE Fragment<F> read(Tile<F, LINES, WIDTH> tile, int line, int depth) {
  if constexpr (IS_WIDE<F>) {
    Sums wide;
    EACH(pair, 4) {
      const int i = line + line_of(pair % 2), k = depth + place_of(2 * pair);
      const Pack<float, 2> two = TURNED ? Pack<float, 2>{{*tile.at(k, i), *tile.at(k + 1, i)}} : load<2>(tile.at(i, k));
      EACH(half, 2) wide.at[2 * pair + half] = two.at[half];
    }
    return narrow<F>(wide);
  } else {
    Fragment<F> f;
    const int row = lane_number() % 8, i = line + lane_number() / 8 % 2 * 8, k = depth + lane_number() / 16 * 8;
#define LOAD_MATRICES(how, pointer) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(shared_address(pointer)) : "memory")
    if constexpr (TURNED) LOAD_MATRICES(".trans", tile.at(k + row, i));
    else LOAD_MATRICES("", tile.at(i + row, k));
    return f;
  }
}

template <Format F> INLINE void multiply_squares(Sums& sums, const Fragment<F>& own, const Fragment<F>& other) {
#define MMA(shape, type, a0, a1, a2, a3, b0, b1) \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
      : "r"(own.at[a0]), "r"(own.at[a1]), "r"(own.at[a2]), "r"(own.at[a3]), "r"(other.at[b0]), "r"(other.at[b1]))
  EACH(half, 2) {
    float* const d = sums.at + 4 * half;
    if constexpr (F == F16) MMA("m16n8k16", "f16", 0, 1, 2, 3, half, half + 2);
    if constexpr (F == BF16) MMA("m16n8k16", "bf16", 0, 1, 2, 3, half, half + 2);
    if constexpr (F == F32) {
      MMA("m16n8k8", "tf32", 0, 2, 1, 3, 2 * half, 2 * half + 1);
      MMA("m16n8k8", "tf32", 4, 6, 5, 7, 2 * half + 4, 2 * half + 5);
    }
  }
}

// Three products keep float32's accuracy, if they are added up apart from the sums: the instruction rounds towards zero.
// A factor that is not finite has NaN for its low part. That is dropped, and the high parts give what IEEE says.
INLINE void multiply_squares(Sums& sums, const Fragment<SPLIT>& own, const Fragment<SPLIT>& other) {
  // The small products are made apart too: a score must have the same bits whichever of its operands is the own one.
  Sums part = {}, mirrored = {};
  multiply_squares(part, own.low, other.high);
  multiply_squares(mirrored, own.high, other.low);
  EACH(at, SHARE) {
    const float small = part.at[at] + mirrored.at[at];
    part.at[at] = fabsf(small) <= LARGEST_FLOAT ? small : 0;
  }
  multiply_squares(part, own.high, other.high);
  EACH(at, SHARE) sums.at[at] = fmaf(part.at[at], 4, sums.at[at]);
}

template <bool TURNED, int M, class OwnTile> INLINE auto read_own(OwnTile own, int m, int k, int shift) {
  return read<TURNED>(own, first_line_of<M>(m) + shift * !TURNED, 16 * k + shift * TURNED);
}

// `own(m, k)` gives a fragment. A tile that is TURNED has its lines along the depth.
template <bool TURNED, bool ADDS, Format F, int M, int N, int LINES, int WIDTH, class Own>
INLINE void multiply_by_squares(Sums (&sums)[M][N], Tile<F, LINES, WIDTH> tile, Own own) {
  if (!ADDS) EACH(m, M) EACH(n, N) sums[m][n] = {};
  EACH(k, (TURNED ? LINES : WIDTH) / 16) {
    Fragment<F> mine[M];
    EACH(m, M) mine[m] = own(m, k);
    EACH(n, N) {
      const Fragment<F> other = read<TURNED>(tile, 16 * n, 16 * k);
      EACH(m, M) multiply_squares(sums[m][n], mine[m], other);
    }
  }
}

// For float32, wgmma wants the depth along the lines of a tile, and cuts the factors short where it should round them.
// A bulk copy rounds them on the way, and so does whatever else moves them.
INLINE Pack<float, 4> rounded(Pack<float, 4> vector) {
  EACH(at, 4) vector.at[at] = bitcast<float>(to_tf32(vector.at[at]));
  return vector;
}

// Where the square at `line` and `place` of a tile is, for wgmma, with the strides between groups of 8 lines and
// between panels.
template <Format F, int LINES, int WIDTH> INLINE u64 describe(Tile<F, LINES, WIDTH> tile, u32 line, u32 place) {
  const u32 BYTES = tile.PANEL_BYTES, offset = (place / tile.PANEL * LINES + line) * BYTES + place % tile.PANEL * sizeof(*tile.at(0, 0));
  const u64 layout = (u64)(BYTES == 128 ? 1 : BYTES == 64 ? 2 : 3) << 62 | (u64)(BYTES / 2) << 32;
  return layout | (shared_address(tile.start) / 16 & 0x3fff | LINES * BYTES / 16 << 16) + offset / 16;
}

// A team multiplies 64 lines by COUNT squares, without waiting. Those lines are in `own` if OWN_TURNED is -1.
// The instruction names each register, so the generator has DEFINE_WGMMA write one for each width that it uses.
template <int COUNT> struct Wgmma;
#define SQUARE(n) "+f"(d[n].at[0]), "+f"(d[n].at[1]), "+f"(d[n].at[2]), "+f"(d[n].at[3]), \
                  "+f"(d[n].at[4]), "+f"(d[n].at[5]), "+f"(d[n].at[6]), "+f"(d[n].at[7])
#define ISSUE(flag, text, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned." text "; }" \
               : __VA_ARGS__ : "r"(own.at[0]), "r"(own.at[1]), "r"(own.at[2]), "r"(own.at[3]), "l"(own_tile), \
                 "l"(tile), "r"((u32)adds), "n"(OWN_TURNED), "n"((int)TURNED))
#define ISSUE_EITHER(head, fragment, a, b, flag, a_turned, b_turned, ...) { \
  if constexpr (OWN_TURNED < 0) ISSUE(flag, head ", " fragment ", " b ", p, 1, 1" b_turned, __VA_ARGS__); \
  else ISSUE(flag, head ", " a ", " b ", p, 1, 1" a_turned b_turned, __VA_ARGS__); }
#define DEFINE_WGMMA(count, shape, sums, fragment, a, b, flag, a_turned, b_turned, ...) template <> struct Wgmma<count> { \
  template <Format F, int OWN_TURNED, bool TURNED> \
  INLINE void start(Sums* d, const Fragment<F>& own, u64 own_tile, u64 tile, bool adds) { \
    if constexpr (F == F16) \
      ISSUE_EITHER(shape "k16.f32.f16.f16 " sums, fragment, a, b, flag, ", " a_turned, ", " b_turned, __VA_ARGS__) \
    if constexpr (F == BF16) \
      ISSUE_EITHER(shape "k16.f32.bf16.bf16 " sums, fragment, a, b, flag, ", " a_turned, ", " b_turned, __VA_ARGS__) \
    if constexpr (F == F32 || F == ROUNDED) \
      ISSUE_EITHER(shape "k8.f32.tf32.tf32 " sums, fragment, a, b, flag, "", "", __VA_ARGS__) \
  } };

// Keeps the compiler from moving the use of these registers across an asynchronous instruction.
template <int M, int N> INLINE void pin(Sums (&sums)[M][N]) {
  EACH(m, M) EACH(n, N) EACH(at, SHARE) asm volatile("" : "+f"(sums[m][n].at[at]) :: "memory");
}

template <int COUNT, int OWN_TURNED, bool TURNED, Format F, int LINES, int WIDTH, class Own>
INLINE void start_product(Sums* sums, const Own& own, Tile<F, LINES, WIDTH> tile, int n, int depth, bool adds) {
  const u64 other = TURNED ? describe(tile, depth, 16 * n) : describe(tile, 16 * n, depth);
  if constexpr (OWN_TURNED < 0) Wgmma<COUNT>::template start<F, -1, TURNED>(sums + n, own, 0, other, adds);
  else Wgmma<COUNT>::template start<F, OWN_TURNED, TURNED>(sums + n, {}, own, other, adds);
}

// `own(m, k)` gives a fragment if OWN_TURNED is -1, and else a descriptor. An instruction takes up to WIDEST squares.
template <int OWN_TURNED, bool TURNED, bool ADDS, int WIDEST = 16, Format F, int M, int N, int LINES, int WIDTH, class Own>
INLINE void start_products(Sums (&sums)[M][N], Tile<F, LINES, WIDTH> tile, Own own) {
  if (ADDS) pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  const int STEP = 32 / sizeof(*tile.at(0, 0));
  EACH(k, (TURNED ? LINES : WIDTH) / STEP) EACH(m, M) {
    const int FIRST = N < WIDEST ? N : WIDEST;
    start_product<FIRST, OWN_TURNED, TURNED>(sums[m], own(m, k), tile, 0, STEP * k, ADDS || k);
    if constexpr (N > FIRST) start_product<N - FIRST, OWN_TURNED, TURNED>(sums[m], own(m, k), tile, FIRST, STEP * k, ADDS || k);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// With wgmma, `own` must be made anew for each call: CUDA 13.0 reuses the registers of one that a loop keeps.
template <bool TURNED, bool ADDS, Format F, int M, int N, int K, int LINES, int WIDTH>
INLINE void multiply(Sums (&sums)[M][N], Fragment<F> (&own)[M][K], Tile<F, LINES, WIDTH> tile) {
  if constexpr (WARP_GROUPS && !IS_WIDE<F>) {
    EACH(m, M) EACH(k, K) EACH(at, 4) asm volatile("" : "+r"(own[m][k].at[at]) :: "memory");
    start_products<-1, TURNED, ADDS>(sums, tile, [&](int m, int k) { return own[m][k]; });
  } else {
    multiply_by_squares<TURNED, ADDS>(sums, tile, [&](int m, int k) { return own[m][k]; });
  }
}

template <bool OWN_TURNED, bool TURNED, bool ADDS, int WIDEST = 16, Format F, int M, int N, int LINES, int WIDTH, class OwnTile>
INLINE void multiply_in_teams(Sums (&sums)[M][N], OwnTile own, Tile<F, LINES, WIDTH> tile, int shift) {
  // A value that comes from a shuffle is known to be the same in all lanes, as a descriptor must be.
  const u32 first = __shfl_sync(~0u, threadIdx.x / 128, 0) * M * 64, STEP = 32 / sizeof(*tile.at(0, 0));
  start_products<OWN_TURNED, TURNED, ADDS, WIDEST>(sums, tile, [&](int m, int k) {
    return OWN_TURNED ? describe(own, STEP * k + shift, first + 64 * m) : describe(own, first + 64 * m + shift, STEP * k);
  });
}

template <bool OWN_TURNED, bool TURNED, bool ADDS, Format F, int M, int N, int LINES, int WIDTH, class OwnTile>
INLINE void multiply_tiles(Sums (&sums)[M][N], OwnTile own, Tile<F, LINES, WIDTH> tile, int shift) {
  if constexpr (WARP_GROUPS && !IS_WIDE<F>) {
    multiply_in_teams<OWN_TURNED, TURNED, ADDS>(sums, own, tile, shift);
  } else {
    multiply_by_squares<TURNED, ADDS>(sums, tile, [&](int m, int k) { return read_own<OWN_TURNED, M>(own, m, k, shift); });
  }
}

template <Format F, int M, int N> INLINE void finish(Sums (&sums)[M][N]) {
  if constexpr (WARP_GROUPS && !IS_WIDE<F>) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
  }
}
