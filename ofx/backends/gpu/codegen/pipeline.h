// Hopper's ring of stages. Each has a barrier in shared memory, whose phase ends when all of its slice has come.
struct alignas(64) TensorMap { u64 words[16]; };
template <int COUNT> struct TensorMaps { TensorMap at[COUNT]; };

template <int STAGES> INLINE void open_barriers(u64 (&barriers)[STAGES], int arrivals) {
  if (threadIdx.x == 0) {
    EACH(stage, STAGES)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barriers + stage)), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
}

// A barrier for only some of a block's threads, and their share of its registers, of which each started with USUAL.
template <int NUMBER, int THREADS> INLINE void meet() { asm volatile("bar.sync %0, %1;" :: "n"(NUMBER), "n"(THREADS) : "memory"); }
template <int COUNT, int USUAL> INLINE void take_registers() {
  if constexpr (COUNT < USUAL) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
  if constexpr (COUNT > USUAL) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}
INLINE void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

// A place in a ring, with the parity of the laps before.
template <int STAGES> struct Cursor {
  u32 turn = 0, lap = 0;
  METHOD void advance() { if (++turn == STAGES) turn = 0, lap ^= 1; }
  METHOD u32 before() const { return turn ? turn - 1 : STAGES - 1; }
};

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

INLINE void await_phase(u64* barrier, u32 parity) {
  asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// One thread arrives for all bulk copies, with the bytes that they will bring.
INLINE void expect_bytes(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// The copy engine (TMA) fills a tile a panel at a time, with zeros outside the map's bounds.
template <Format F, int LINES, int WIDTH>
INLINE void copy_in_bulk(Tile<F, LINES, WIDTH> tile, const TensorMap& map, int place, int line, int matrix, u64* barrier) {
  EACH(panel, WIDTH / tile.PANEL)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(shared_address(tile.start) + panel * LINES * tile.PANEL_BYTES), "l"(&map),
                    "r"(place + panel * tile.PANEL), "r"(line), "r"(matrix), "r"(shared_address(barrier)) : "memory");
}

// A thread arrives once the vectors that it is copying have come. If it STORED any itself, wgmma must see those too.
template <bool STORED> INLINE void arrive_with_copies(u64* barrier) {
  const u32 address = shared_address(barrier);
  if constexpr (STORED) {
    asm volatile("fence.proxy.async.shared::cta; cp.async.mbarrier.arrive.shared::cta.b64 [%0]; "
                 "mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
  } else {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(address) : "memory");
  }
}

template <int PENDING> INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Which of each 8 terms is the one in `place`. Taking the even ones first keeps the reads of a turned tile in
// different banks, and any order will do if both operands have it.
template <bool EVEN_FIRST> INLINE int term_at(int place) {
  return EVEN_FIRST ? place / 8 * 8 + place % 4 * 2 + place / 4 % 2 : place;
}

// Each thread turns squares of 4 by 4, chosen so that eight neighbours read and write different banks.
template <int THREADS, bool EVEN_FIRST, int DEPTH, int WIDTH> struct Transposer {
  static const int COUNT = DEPTH * WIDTH / 16, ROUNDS = (COUNT + THREADS - 1) / THREADS;
  u32 reads[ROUNDS][4], writes[ROUNDS][4];
  // In the last round.
  bool is_busy;

  METHOD Transposer(u32 rank) : is_busy(rank + (ROUNDS - 1) * THREADS < COUNT) {
    EACH(round, ROUNDS) EACH(at, 4) {
      const u32 number = round * THREADS + rank, down = number % (DEPTH / 4);
      const u32 across = number / (DEPTH / 4) ^ (!EVEN_FIRST ? down / 2 % 4 : down & (WIDTH % 32 ? 2 : 6));
      reads[round][at] = Tile<F32, DEPTH, WIDTH>::offset(term_at<EVEN_FIRST>(4 * down + at), 4 * across);
      writes[round][at] = Tile<F32, WIDTH, DEPTH>::offset(4 * across + at, 4 * down);
      // Otherwise they are computed anew for each slice.
      asm volatile("" : "+r"(reads[round][at]), "+r"(writes[round][at]));
    }
  }

  // If the two tiles are in one place, `between` is a barrier.
  template <class Between> METHOD void operator()(Tile<F32, WIDTH, DEPTH> to, Tile<F32, DEPTH, WIDTH> from, Between between) const {
    Pack<float, 4> lines[ROUNDS][4], turned;
    EACH(round, ROUNDS) EACH(at, 4)
      if (round < COUNT / THREADS || is_busy) lines[round][at] = load<4>((float*)(from.start + reads[round][at]));
    between();
    EACH(round, ROUNDS) EACH(at, 4) {
      EACH(line, 4) turned.at[line] = lines[round][line].at[at];
      if (round < COUNT / THREADS || is_busy) store<4>((float*)(to.start + writes[round][at]), rounded(turned));
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
};

// Own lines pass through registers, so their tile may lie either way. No earlier product may still be running.
template <bool OWN_TURNED, bool EVEN_FIRST, int WIDEST = 16, int M, int N, int LINES, int WIDTH, class OwnTile>
INLINE void multiply_from_registers(Sums (&sums)[M][N], OwnTile own, Tile<F32, LINES, WIDTH> tile, int shift) {
  Fragment<F32> mine[M][WIDTH / 8];
  EACH(m, M) EACH(k, WIDTH / 8) {
    Fragment<F32>& f = mine[m][k];
    if constexpr (OWN_TURNED) {
      EACH(at, 4) {
        const int line = first_line_of<M>(0) + line_of(at % 2), place = lane_number() % 4 + at / 2 * 4;
        f.at[at] = *(u32*)((u8*)own.at(term_at<EVEN_FIRST>(place) + shift, line) + own.offset(8 * k, 64 * m));
      }
    } else {
      LOAD_MATRICES("", own.at(first_line_of<M>(m) + lane_number() % 16 + shift, 8 * k + lane_number() / 16 * 4));
    }
    EACH(at, 4) f.at[at] = to_tf32(bitcast<float>(f.at[at]));
  }
  EACH(m, M) EACH(k, WIDTH / 8) EACH(at, 4) asm volatile("" : "+r"(mine[m][k].at[at]) :: "memory");
  start_products<-1, false, true, WIDEST>(sums, tile, [&](int m, int k) { return mine[m][k]; });
}
