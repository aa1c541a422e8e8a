// What a wavefront does on the matrix cores, 16 lines by 16 places at a time. A vendor's header follows, and defines:
//   RUN, LINES_PER_LANE   a lane's share of such a square is runs of RUN places, on that many lines
//   line_of, place_of     where element `at` of the share is; slot_of numbers the lane's lines
//   Fragment              an operand in registers, which `narrow` makes of sums
//   multiply              sums (+)= own fragments times a tile; multiply_tiles takes those from a tile, `shift` lines on
//   finish                completes the sums of those two
//   settle                puts sums from turned tiles, whose order is the card's own until then, where `place_of` says
//   SCALE_LINES           multiplies a square of sums by a factor for each of the lane's lines
//   across_line           folds a value over the lanes that share a line
//   await_tiles           a barrier, after which all but the PENDING last groups of copies can be multiplied
// SPLIT is float32 that must not be rounded, on a card whose instruction would. Each factor becomes two.
// ROUNDED is float32 whose last bits are zeros, so that wgmma can take it as it lies.
enum Format { F16, BF16, F32, SPLIT, ROUNDED, E4M3, E5M2 };
template <Format F> struct Stored { typedef u16 Type; };
template <> struct Stored<F32> { typedef float Type; };
template <> struct Stored<SPLIT> { typedef float Type; };
template <> struct Stored<ROUNDED> { typedef float Type; };
template <> struct Stored<E4M3> { typedef u8 Type; };
template <> struct Stored<E5M2> { typedef u8 Type; };

#define EACH(name, count) _Pragma("unroll") for (int name = 0; name < (count); name++)
#define METHOD __device__ inline __attribute__((always_inline))

#define LARGEST_FLOAT 3.40282347e38f

const int SHARE = 256 / WAVEFRONT;
#ifdef __CUDACC_RTC__
struct Sums { float at[SHARE]; };
#else
// As separate floats, the compiler would pair them up anew and move them around every matrix instruction.
typedef float Accumulator __attribute__((ext_vector_type(SHARE)));
struct Sums { Accumulator at; };
#endif

INLINE int lane_number() { return threadIdx.x % WAVEFRONT; }
// Four wavefronts are a team, with M times 64 lines. This is where a wavefront's `m`-th square of them starts.
template <int M> INLINE int first_line_of(int m) {
  const int wave = threadIdx.x / WAVEFRONT;
  return (wave / 4 * M + m) * 64 + wave % 4 * 16;
}
INLINE int least(int a, int b) { return a < b ? a : b; }

// Lines in shared memory, cut into panels of up to 128 bytes a line. The 16-byte vectors of a line are permuted by
// its number, so that eight lines fall in different banks. Hopper's instructions expect this very layout.
template <Format F, int LINES, int WIDTH> struct Tile {
  typedef typename Stored<F>::Type T;
  static const Format FORMAT = F;
  static const int LINE_BYTES = WIDTH * sizeof(T);
  static const int PANEL_BYTES = LINE_BYTES % 128 == 0 ? 128 : LINE_BYTES % 64 == 0 ? 64 : 32;
  static const int PANEL = PANEL_BYTES / sizeof(T);
  u8* start;

  INLINE u32 offset(u32 line, u32 place) {
    const u32 within = place % PANEL * (u32)sizeof(T) ^ (line * PANEL_BYTES / 8 & PANEL_BYTES - 16);
    return (place / PANEL * LINES + line) * PANEL_BYTES + within;
  }
  METHOD T* at(u32 line, u32 place) const { return (T*)(start + offset(line, place)); }
};

// What a mask does in the COUNT squares of own lines from `first`. `Shortcuts` in the compiler describes the words.
template <int COUNT, int SQUARES, int WORDS> struct Route {
  const u32* words;
  int first;

  METHOD u32 word(int square, int number) const { return words[least(first + square, SQUARES - 1) * WORDS + number]; }
  METHOD u32 open_somewhere(u32 from) const {
    u32 bits = 0;
    EACH(square, COUNT) bits |= word(square, from / 16);
    return (bits & 0xffff) >> from % 16;
  }
  METHOD bool open_everywhere(u32 at) const {
    u32 bits = ~0u;
    EACH(square, COUNT) bits &= word(square, at / 16);
    return bits >> 16 >> at % 16 & 1;
  }
  // The first tile from `tile` on in which the mask is open somewhere, or one past them all.
  template <int TILES_PER_SQUARE> METHOD int next(u32 tile) const {
    for (; tile < WORDS * 16 * TILES_PER_SQUARE; tile = (tile | 16 * TILES_PER_SQUARE - 1) + 1) {
      const u32 square = tile / TILES_PER_SQUARE, bits = open_somewhere(square);
      if (bits) return bits & 1 ? tile : (square + 31 - __clz(bits & -bits)) * TILES_PER_SQUARE;
    }
    return tile;
  }
};

INLINE u32 either(u32 a, u32 b) { return a | b; }
// Whether any of `count` flags is set. The whole wavefront must call this.
INLINE bool any_of(const u8* flags, int count) {
  u32 found = 0;
  for (int at = lane_number(); at < count; at += WAVEFRONT) found |= flags[at];
  return Team<1, WAVEFRONT>::in_wavefront(found, either);
}
template <int THREADS> INLINE bool any_in_block(bool flag, u32* votes) {
  Team<1, THREADS>::publish(votes, Team<1, THREADS>::in_wavefront((u32)flag, either));
  __syncthreads();
  return Team<1, THREADS>::collect(votes, either);
}
