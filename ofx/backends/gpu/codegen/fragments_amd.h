// The fragments of fragments.h on MFMA (CDNA) and WMMA (RDNA 3 and 4), with the layouts of AMD's ISA documents.
// In a result D[i][j] a lane has one j and several i, and in an operand one line and several depths. So the own
// operand is given as B, and the result is the transpose: it then has the layout of an operand, ready for a next product.
const int RUN = SHARE, LINES_PER_LANE = 1;
INLINE int slot_of(int) { return 0; }
INLINE int place_of(int at) { return lane_number() / 16 * SHARE + at; }
#if GENERATION == 11
// Here the halves of a wavefront have the even and the odd i. Reading the lines in this order makes those two runs.
INLINE int line_of(int) { return lane_number() % 2 * 8 + lane_number() % 16 / 2; }
// And both halves hold every depth of an operand.
const int DEPTHS = 16;
#else
INLINE int line_of(int) { return lane_number() % 16; }
const int DEPTHS = SHARE;
#endif

#define SCALE_LINES(sums, factors) sums.at *= factors[0]

template <class T, class Fold> INLINE T across_line(T value, Fold fold) {
  return Team<16, WAVEFRONT / 16>::in_wavefront(value, fold);
}

template <int PENDING> INLINE void await_tiles() { __syncthreads(); }

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));
template <Format F, int N> using Elements = Vector<typename Stored<F>::Type, N>;
template <Format F> struct Fragment { Elements<F, DEPTHS> at; };

// No copy to shared memory goes on by itself, so a vector waits in registers while the tile before it is multiplied.
typedef Vector<u32, 4> __attribute__((may_alias)) Fetched;
INLINE Fetched fetch_vector(const void* from, bool wanted) { return wanted ? *(const Fetched*)from : Fetched{}; }
template <int N, class T> INLINE Fetched fetch_vector(Pack<T, N> pack) { return __builtin_bit_cast(Fetched, pack); }
INLINE void deposit_vector(void* to, Fetched vector) { *(Fetched*)to = vector; }

typedef Vector<float, 2> Floats;
template <Format F> INLINE u32 narrow_pair(Floats x) {
  if (F == F16) return __builtin_bit_cast(u32, __builtin_convertvector(x, Vector<_Float16, 2>));
#ifdef __gfx950__
  return __builtin_bit_cast(u32, __builtin_convertvector(x, Vector<__bf16, 2>));
#else
  // Adding half of the last place as a float keeps a NaN without a test. Ties round away from zero.
  const Floats power = __builtin_bit_cast(Floats, __builtin_bit_cast(Vector<u32, 2>, x) & 0xff800000);
  const auto raised = __builtin_bit_cast(Vector<u32, 2>, __builtin_elementwise_fma(power, Floats(0x1p-8f), x));
  return __builtin_amdgcn_perm(raised[1], raised[0], 0x07060302);
#endif
}

template <Format F> INLINE Fragment<F> narrow(const Sums& sums) {
  if constexpr (F == F32) {
    return __builtin_bit_cast(Fragment<F>, sums);
  } else {
    Vector<u32, SHARE / 2> mine;
    EACH(at, SHARE / 2) mine[at] = narrow_pair<F>(Floats{sums.at[2 * at], sums.at[2 * at + 1]});
#if GENERATION == 11
    Vector<u32, 8> both;
    EACH(at, 4) {
      const u32 theirs = swap_word(mine[at], 16);
      both[at] = lane_number() < 16 ? mine[at] : theirs;
      both[at + 4] = lane_number() < 16 ? theirs : mine[at];
    }
    return __builtin_bit_cast(Fragment<F>, both);
#else
    return __builtin_bit_cast(Fragment<F>, mine);
#endif
  }
}

// Products over K squares of depth go in steps of this many, so that a lane's depths in a step fill 16 bytes.
template <Format F> const int DEEPEST = GENERATION == 11 ? 1 : 16 / sizeof(Elements<F, DEPTHS>);
template <Format F, int K> const int DEEP = K % DEEPEST<F> == 0 ? DEEPEST<F> : DEEPEST<F> / 2;
// The order of the depths is free if both operands keep it. A lane's are neighbours, unless they were sums.
template <int SQUARES> INLINE int depth_of(int at) {
  return (DEPTHS < 16 ? lane_number() / 16 * SQUARES * DEPTHS : 0) + at;
}
// Where to take element `at` of square `n` from, for own fragments that are to multiply a tile that is not turned.
template <Format F, int K> INLINE int held_place(int n, int at) {
  return DEEP<F, K> == 1 ? n * 16 + place_of(at) : n / 2 * 32 + depth_of<2>(n % 2 * DEPTHS + at);
}

// As `tile.at(line + lines, place + places)`, in a form that leaves the constants to the instruction. `lines` is a
// multiple of 16, and so does not change how a line is permuted.
template <Format F, int LINES, int WIDTH>
INLINE auto beyond(Tile<F, LINES, WIDTH> tile, int line, int place, int lines, int places) {
  return tile.at(line, place + places % tile.PANEL) + (places / tile.PANEL * LINES + lines) * tile.PANEL;
}

template <int SQUARES, Format F, int LINES, int WIDTH>
INLINE auto read_along(Tile<F, LINES, WIDTH> tile, int first, int square, int step) {
  const int COUNT = SQUARES * DEPTHS, VECTOR = 16 / sizeof(*tile.at(0, 0)), PART = COUNT < VECTOR ? COUNT : VECTOR;
  Elements<F, PART> parts[COUNT / PART];
  typedef Elements<F, PART> __attribute__((may_alias)) Part;
  EACH(part, COUNT / PART) {
    const int line = first + line_of(0), depth = depth_of<SQUARES>(part * PART);
    parts[part] = *(const Part*)beyond(tile, line, depth, 16 * square, 16 * SQUARES * step);
  }
  return __builtin_bit_cast(Elements<F, COUNT>, parts);
}

// In a turned tile, a wide read gives one depth of GROUP neighbouring lines, so each of those goes to another of
// GROUP operands. A lane's sums then are its usual ones in another order: `at` of the n-th is number `at * GROUP + n`.
template <int N> const int GROUP_OF = N % 2 ? 1 : N % 4 ? 2 : 4;
template <int SQUARES, bool WERE_SUMS, int GROUP, Format F, int LINES, int WIDTH>
INLINE void read_across(Elements<F, SQUARES * DEPTHS> (&made)[GROUP], Tile<F, LINES, WIDTH> tile, int first, int square,
                        int step, int shift = 0) {
  const int COUNT = SQUARES * DEPTHS, number = line_of(0) % SHARE * GROUP;
  const int place = first + number / SHARE * 16 + line_of(0) / SHARE * SHARE + number % SHARE;
  const auto address = [&](int at) {
    const int depth = WERE_SUMS ? depth_of<1>(at % DEPTHS) : depth_of<SQUARES>(at);
    return beyond(tile, depth + shift, place, 16 * (SQUARES * step + WERE_SUMS * at / DEPTHS), 16 * square);
  };
  if constexpr (F == F32 || GROUP == 1) {
    EACH(at, COUNT) {
      const auto pack = load<GROUP>(address(at));
      EACH(n, GROUP) made[n][at] = pack.at[n];
    }
  } else if constexpr (F == E4M3 || F == E5M2) {
    typedef u16 __attribute__((may_alias)) Two;
    typedef u32 __attribute__((may_alias)) Four;
    Vector<u32, COUNT / 4> words[GROUP];
    EACH(at, COUNT / 4) {
      u32 read[4];
      EACH(k, 4) read[k] = GROUP == 4 ? *(const Four*)address(4 * at + k) : *(const Two*)address(4 * at + k);
      EACH(n, GROUP) {
        const u32 zip = n < 2 ? 0x05010400 : 0x07030602;
        const u32 low = __builtin_amdgcn_perm(read[1], read[0], zip), high = __builtin_amdgcn_perm(read[3], read[2], zip);
        words[n][at] = __builtin_amdgcn_perm(high, low, n % 2 ? 0x07060302 : 0x05040100);
      }
    }
    EACH(n, GROUP) made[n] = __builtin_bit_cast(Elements<F, COUNT>, words[n]);
  } else {
    typedef Vector<u32, GROUP / 2> __attribute__((may_alias)) Pairs;
    Vector<u32, COUNT / 2> words[GROUP];
    EACH(at, COUNT / 2) {
      const Pairs low = *(const Pairs*)address(2 * at), high = *(const Pairs*)address(2 * at + 1);
      EACH(n, GROUP) words[n][at] = __builtin_amdgcn_perm(high[n / 2], low[n / 2], n % 2 ? 0x07060302 : 0x05040100);
    }
    EACH(n, GROUP) made[n] = __builtin_bit_cast(Elements<F, COUNT>, words[n]);
  }
}

#define AS(T, operand) __builtin_bit_cast(Vector<T, COUNT>, operand)
#define OPERANDS(T) AS(T, other), AS(T, own), d
template <Format F, int COUNT>
INLINE Accumulator instruction(Accumulator d, Elements<F, COUNT> own, Elements<F, COUNT> other) {
#if GENERATION == 9
#ifdef __gfx950__
  if constexpr (COUNT == 8 && F == F16) return __builtin_amdgcn_mfma_f32_16x16x32_f16(OPERANDS(_Float16), 0, 0, 0);
  if constexpr (COUNT == 8 && F == BF16) return __builtin_amdgcn_mfma_f32_16x16x32_bf16(OPERANDS(__bf16), 0, 0, 0);
#endif
  if constexpr (COUNT == 8) return instruction<F, 4>(instruction<F, 4>(d, own.lo, other.lo), own.hi, other.hi);
  else if constexpr (F == BF16) return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(OPERANDS(short), 0, 0, 0);
#ifndef __gfx90a__  // Its float16 instruction takes subnormal numbers for zero, and the float32 one does not.
  else if constexpr (F == F16) return __builtin_amdgcn_mfma_f32_16x16x16f16(OPERANDS(_Float16), 0, 0, 0);
#endif
  else {
    const auto wide = [](auto x) { return F == F16 ? from_f16(x) : (float)x; };
    EACH(at, 4) d = __builtin_amdgcn_mfma_f32_16x16x4f32(wide(other[at]), wide(own[at]), d, 0, 0, 0);
    return d;
  }
#elif GENERATION == 11
  if constexpr (F == F16) return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(OPERANDS(_Float16));
  else return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(OPERANDS(short));
#else
  if constexpr (F == F16) return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(OPERANDS(_Float16));
  else return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(OPERANDS(short));
#endif
}

// AMD calls the 8-bit floats fp8 and bf8, and the formats of the two operands may differ.
#if GENERATION == 9
#define OF_CODES(types) __builtin_amdgcn_mfma_f32_16x16x32_##types( \
  __builtin_bit_cast(long, other), __builtin_bit_cast(long, own), d, 0, 0, 0)
#else
#define OF_CODES(types) __builtin_amdgcn_wmma_f32_16x16x16_##types##_w32_gfx12( \
  __builtin_bit_cast(Vector<int, COUNT / 4>, other), __builtin_bit_cast(Vector<int, COUNT / 4>, own), d)
#endif
template <Format OWN, Format F, int COUNT>
INLINE Accumulator on_codes(Accumulator d, Elements<F, COUNT> own, Elements<F, COUNT> other) {
  if constexpr (COUNT == 16) return on_codes<OWN, F, 8>(on_codes<OWN, F, 8>(d, own.lo, other.lo), own.hi, other.hi);
  else if constexpr (F == E4M3 && OWN == E4M3) return OF_CODES(fp8_fp8);
  else if constexpr (F == E4M3) return OF_CODES(fp8_bf8);
  else if constexpr (OWN == E4M3) return OF_CODES(bf8_fp8);
  else return OF_CODES(bf8_bf8);
}

// `own(m, step)` gives an operand. A tile that is TURNED has its lines along the depth.
template <Format OWN, bool TURNED, bool ADDS, bool WERE_SUMS, Format F, int M, int N, int LINES, int WIDTH, class Own>
INLINE void multiply_by_steps(Sums (&sums)[M][N], Tile<F, LINES, WIDTH> tile, Own own) {
  const int K = (TURNED ? LINES : WIDTH) / 16, SQUARES = DEEP<F, K>, COUNT = SQUARES * DEPTHS;
  const int GROUP = TURNED ? GROUP_OF<N> : 1;
  if (!ADDS) EACH(m, M) EACH(n, N) sums[m][n] = {};
  EACH(step, K / SQUARES) {
    Elements<F, COUNT> mine[M], others[GROUP];
    EACH(m, M) mine[m] = own(m, step);
    EACH(group, N / GROUP) {
      if constexpr (TURNED) read_across<SQUARES, WERE_SUMS>(others, tile, 0, GROUP * group, step);
      else others[0] = read_along<SQUARES>(tile, 0, group, step);
      EACH(n, GROUP) EACH(m, M) {
        Sums& into = sums[m][group * GROUP + n];
        if constexpr (F == E4M3 || F == E5M2) into.at = on_codes<OWN, F, COUNT>(into.at, mine[m], others[n]);
        else into.at = instruction<F, COUNT>(into.at, mine[m], others[n]);
      }
      // Left alone, the compiler starts all the reads at once, even if it must spill for that.
      if (M * N * SHARE > 64 && group % (4 / GROUP) == 4 / GROUP - 1) __builtin_amdgcn_sched_barrier(0);
    }
  }
}

template <int M, int N> INLINE void settle(Sums (&sums)[M][N]) {
  const int GROUP = GROUP_OF<N>;
  Sums settled[M][N];
  EACH(m, M) EACH(n, N) EACH(at, SHARE) {
    const int number = at * GROUP + n % GROUP;
    settled[m][n - n % GROUP + number / SHARE].at[number % SHARE] = sums[m][n].at[at];
  }
  EACH(m, M) EACH(n, N) sums[m][n] = settled[m][n];
}

// Own fragments are weights if the tile is turned, and otherwise were taken from `held_place`.
template <bool TURNED, bool ADDS, Format F, int M, int N, int K, int LINES, int WIDTH>
INLINE void multiply(Sums (&sums)[M][N], Fragment<F> (&own)[M][K], Tile<F, LINES, WIDTH> tile) {
  multiply_by_steps<F, TURNED, ADDS, TURNED>(sums, tile, [&](int m, int step) {
    if constexpr (DEEP<F, K> == 1) return own[m][step].at;
    else return __builtin_shufflevector(own[m][2 * step].at, own[m][2 * step + 1].at, 0, 1, 2, 3, 4, 5, 6, 7);
  });
}

template <bool OWN_TURNED, bool TURNED, bool ADDS, Format F, int M, int N, int LINES, int WIDTH, class OwnTile>
INLINE void multiply_tiles(Sums (&sums)[M][N], OwnTile own, Tile<F, LINES, WIDTH> tile, int shift) {
  multiply_by_steps<OwnTile::FORMAT, TURNED, ADDS, false>(sums, tile, [&](int m, int step) {
    const int SQUARES = DEEP<F, (TURNED ? LINES : WIDTH) / 16>;
    Elements<F, SQUARES * DEPTHS> made[1];
    if constexpr (OWN_TURNED) read_across<SQUARES, false>(made, own, first_line_of<M>(0), 4 * m, step, shift);
    else made[0] = read_along<SQUARES>(own, first_line_of<M>(0) + shift, 4 * m, step);
    return made[0];
  });
}

template <Format F, int M, int N> INLINE void finish(Sums (&)[M][N]) {}
