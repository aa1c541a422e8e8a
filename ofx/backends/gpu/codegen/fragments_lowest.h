// What a lane keeps of one line while a sweep looks for its lowest keys. An *entry* is a key above its position, so
// that of equal keys the earlier is lower.
const i32 HIGHEST_KEY = 0x7fffffff, LOWEST_KEY = -HIGHEST_KEY - 1;
const i64 NO_ENTRY = 0x7fffffffffffffff;
// The places of a square that a lane has on each of its lines.
const int PLACES = SHARE / LINES_PER_LANE;

INLINE i64 entry_of(i32 key, u32 position) { return (u64)(u32)key << 32 | position; }
INLINE i64 lower_entry(i64 a, i64 b) { return a < b ? a : b; }
INLINE i32 higher_key(i32 a, i32 b) { return a > b ? a : b; }
INLINE i32 in_total_order(i32 bits) { return bits < 0 ? bits ^ HIGHEST_KEY : bits; }
// How far a lane's key number `at` is from its first.
INLINE int distance_of(u32 at) { return at / PLACES * 16 + at % PLACES / RUN * 8 + at % RUN; }

// The first lowest float, or the first NaN. It must meet the keys in the order of their positions.
struct FirstLowest {
  float key;
  int position;

  METHOD void start(int first) { key = bitcast<float>(0x7f800000), position = first - place_of(0); }
  template <int N> METHOD void take(const float (&keys)[N], int first) {
    EACH(at, N) {
      const bool is_lower = !(keys[at] >= key) & (key == key);
      key = is_lower ? keys[at] : key;
      position = is_lower ? first + distance_of(at) : position;
    }
  }
  METHOD i64 pop() const {
    const i32 rank = key != key ? LOWEST_KEY : key == 0 ? 0 : in_total_order(bitcast<i32>(key));
    return across_line(entry_of(rank, position + place_of(0)), lower_entry);
  }
  INLINE float key_of(i64 entry) { return bitcast<float>(in_total_order(entry >> 32)); }
};

// The K lowest integers, in order. The whole wavefront must call `take` and `pop`.
template <int K> struct Lowest {
  i64 kept[K];

  METHOD void start(int) { EACH(at, K) kept[at] = NO_ENTRY; }
  template <int N> METHOD void take(const i32 (&keys)[N], int first) {
    // The lanes of a line together have K entries that are no higher than the highest of each one's share of K.
    const int LANES = 16 / PLACES;
    const i32 shared = across_line(rival_of(kept[(K - 1) / LANES], first), higher_key);
    const i32 limit = least(shared, rival_of(kept[K - 1], first));
    bool has_any = false;
    EACH(at, N) has_any |= keys[at] <= limit;
    if (has_any) {
      u32 waiting = 0;
      EACH(at, N) waiting |= (u32)(keys[at] <= limit) << at;
      _Pragma("unroll 1") do {
        const u32 at = 31 - __clz(waiting);
        waiting ^= 1u << at;
        insert(entry_of(pick<N>(keys, at), first + place_of(0) + distance_of(at)));
      } while (waiting);
    }
  }
  METHOD i64 pop() {
    const i64 best = across_line(kept[0], lower_entry);
    const bool is_mine = kept[0] == best;
    EACH(at, K) {
      const i64 own = kept[at], next = at + 1 < K ? kept[(at + 1) % K] : NO_ENTRY;
      kept[at] = is_mine ? next : own;
    }
    return best;
  }
  INLINE i32 key_of(i64 entry) { return entry >> 32; }

  // The highest key in the tile from `first` that might be lower than `entry`, which is from another tile.
  INLINE i32 rival_of(i64 entry, u32 first) { return key_of(entry) - ((u32)entry < first & key_of(entry) > LOWEST_KEY); }
  // `keys[at]`, without an index that would move them out of their registers.
  template <int N> INLINE i32 pick(const i32* keys, u32 at) {
    if constexpr (N == 1) {
      return *keys;
    } else {
      const i32 low = pick<N / 2>(keys, at), high = pick<N / 2>(keys + N / 2, at);
      return at & N / 2 ? high : low;
    }
  }
  METHOD void insert(i64 entry) {
    i64 moved = entry;
    EACH(at, K) {
      const i64 old = kept[at];
      kept[at] = entry < old ? moved : old;
      moved = entry < old ? old : entry;
    }
  }
};
