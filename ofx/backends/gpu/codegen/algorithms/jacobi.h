// Eigenvectors and singular vectors of small matrices by two-sided Jacobi rotations, which docs/linear-algebra.md
// describes. Operands are finite, and all is laid out as LAPACK has it.
#ifndef OFX_JACOBI
#define OFX_JACOBI
namespace jacobi {

const int MOST_SWEEPS = 100;

template <class T> struct Limits;
template <> struct Limits<float> {
  static constexpr float EPSILON = 0x1p-23f, SMALLEST = 0x1p-120f, LARGE = 0x1p112f, BOOST = 0x1p64f;
};
template <> struct Limits<double> {
  static constexpr double EPSILON = 0x1p-52, SMALLEST = 0x1p-1016, LARGE = 0x1p1008, BOOST = 0x1p512;
};

// An angle may be a few units in the last place off, if its sine and cosine agree.
INLINE float ratio(float a, float b) { return a * quick_inverse(b); }
INLINE double ratio(double a, double b) { return a / b; }

// With the tangent of half the angle for its cosine, a small rotation is a small correction, and loses few digits.
template <class T> struct alignas(2 * sizeof(T)) Rotation {
  T sine, half;

  __device__ void apply(T& x, T& y) const {
    const T first = fma(-sine, fma(half, x, y), x);
    y = fma(sine, fma(-half, y, x), y);
    x = first;
  }
};

template <class T> INLINE Rotation<T> rotation(T half) { return {2 * half / fma(half, half, (T)1), half}; }

// The angle whose tangent is y / x, where x is not negative.
template <class T> INLINE Rotation<T> towards(T x, T y) {
  const T larger = fmax(fmax(x, fabs(y)), Limits<T>::SMALLEST);
  x = y == 0 ? 1 : ratio(x, larger), y = ratio(y, larger);
  return rotation(ratio(y, x + sqrt(fma(x, x, y * y))));
}

// The tangent of the smaller angle that makes [[-gap, b], [b, gap]] diagonal.
template <class T> INLINE T tangent(T gap, T b) {
  const T larger = fmax(fmax(fabs(gap), fabs(b)), Limits<T>::SMALLEST);
  const T x = ratio(gap, larger), y = ratio(b, larger);
  return y == 0 ? 0 : ratio(y, x + copysign(sqrt(fma(x, x, y * y)), x));
}

// An element of the diagonal takes hundreds of small changes, so what rounding loses of one is added to the next.
template <class T> INLINE void add(T& sum, T& lost, T change) {
  const T old = sum;
  change += lost;
  sum += change;
  lost = change - (sum - old);
}

// The rotations of its rows and columns that make [[a, b], [c, d]] diagonal, and what they add to a and d.
template <bool SYMMETRIC, class T>
INLINE Pack<T, 2> diagonalize(T a, T& b, T& c, T d, Rotation<T>& left, Rotation<T>& right) {
  // Flipping a row so that both ends of the diagonal have one sign keeps the angles small.
  const T first = SYMMETRIC ? 1 : copysign((T)1, a), second = SYMMETRIC ? 1 : copysign((T)1, d);
  a *= first, b *= first, c *= second, d *= second;
  const T skew = fabs(b - c) / 2;
  T to_a = 0, to_d = 0;
  if (!SYMMETRIC) {
    left = towards(a + d, b - c);
    to_a = -left.sine * fma(left.half, a, c), to_d = left.sine * fma(-left.half, d, b);
    b = fma(-left.sine, fma(left.half, b, d), b);
  }
  // Among equal singular values, large turns for small gains would only stir what is left. So those wait a sweep.
  const T gap = (d - a + (to_d - to_a)) / 2;
  const bool waits = !SYMMETRIC && fabs(b) < skew / 2 && fabs(gap) < skew;
  const T t = waits ? 0 : tangent(gap, b), half = ratio(t, 1 + sqrt(fma(t, t, (T)1)));
  right = rotation(half);
  left = SYMMETRIC ? right : rotation(first * second * ratio(left.half + half, fma(-left.half, half, (T)1)));
  const Pack<T, 2> changes = {{first * fma(-t, b, to_a), second * fma(t, b, to_d)}};
  c = waits ? second * b : 0, b = waits ? first * b : 0;
  return changes;
}

// The rows meet in PAIRS, as the players of a tournament do. The last stays put, and may be a row of zeros.
template <int PAIRS> INLINE void opponents(int pair, int round, int& p, int& q) {
  const int ROUNDS = 2 * PAIRS - 1;
  p = round + pair - (round + pair < ROUNDS ? 0 : ROUNDS);
  q = pair == 0 ? ROUNDS : round - pair + (round < pair ? ROUNDS : 0);
}

// A symmetric matrix has only the first basis.
template <class T, int N, int MATRICES, int THREADS, bool SYMMETRIC>
INLINE void decompose(const T* input, T* values, T* left_basis, T* right_basis, i32* status, u64 count) {
  const int PAIRS = (N + 1) / 2, SIDE = 2 * PAIRS, ODD = SIDE + 1, SIDES = SYMMETRIC ? 1 : 2;
  const int CROSSINGS = PAIRS * (PAIRS - 1) / 2 * SIDES;
  // The matrix, and then each basis with its vectors as rows.
  __shared__ T tiles[MATRICES][1 + SIDES][SIDE * ODD];
  __shared__ Rotation<T> rotations[MATRICES][PAIRS][SIDES];
  __shared__ T lost[MATRICES][SIDE];
  __shared__ u32 sizes[MATRICES], busy_until[MATRICES], any_busy_until;
  __shared__ u8 order[MATRICES][N];
  const u64 first = (u64)blockIdx.x * MATRICES;
  const u32 matrices = count - first < MATRICES ? count - first : MATRICES;
  // Of a symmetric matrix only the lower triangle is kept.
  const auto element = [&](u32 m, int i, int j) -> T& { return tiles[m][0][SYMMETRIC && i < j ? j * ODD + i : i * ODD + j]; };
  // One step either way leaves room for every sum, and for the digits of small elements.
  const auto scale = [&](u32 m) { return sizes[m] & 2 ? (T)0x1p-16 : sizes[m] ? 1 : Limits<T>::BOOST; };

  if (threadIdx.x < MATRICES) sizes[threadIdx.x] = busy_until[threadIdx.x] = 0;
  if (threadIdx.x == 0) any_busy_until = 0;
  __syncthreads();
  for (u32 at = threadIdx.x; at < matrices * SIDE * SIDE; at += THREADS) {
    const u32 m = at / (SIDE * SIDE), i = at / SIDE % SIDE, j = at % SIDE;
    const T x = i < N && j < N && (!SYMMETRIC || j <= i) ? input[(first + m) * N * N + i * N + j] : 0;
    tiles[m][0][i * ODD + j] = x;
    for (int basis = 1; basis <= SIDES; basis++) tiles[m][basis][i * ODD + j] = i == j;
    if (i == 0) lost[m][j] = 0;
    if (fabs(x) >= 1) atomicOr(sizes + m, fabs(x) > Limits<T>::LARGE ? 3u : 1u);
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < matrices * SIDE * SIDE; at += THREADS)
    tiles[at / (SIDE * SIDE)][0][at / SIDE % SIDE * ODD + at % SIDE] *= scale(at / (SIDE * SIDE));
  __syncthreads();

#pragma unroll 1
  for (u32 sweep = 0; sweep == any_busy_until && sweep < MOST_SWEEPS; sweep++) {
    bool has_turned = false;
#pragma unroll 1
    for (int round = 0; round < SIDE - 1; round++) {
      int p, q, r, s;
      if (threadIdx.x < matrices * PAIRS) {
        const u32 m = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
        opponents<PAIRS>(pair, round, p, q);
        T a = element(m, p, p), b = element(m, p, q), c = element(m, q, p), d = element(m, q, q);
        const T off = fmax(fabs(b), fabs(c));
        Rotation<T> left = {}, right = {};
        // Each is judged beside its own part of the diagonal, so that small values keep their digits too.
        const T negligible = fmax(Limits<T>::EPSILON / 4 * fmin(fabs(a), fabs(d)), Limits<T>::SMALLEST);
        if (busy_until[m] == sweep && off > negligible) {
          has_turned |= off > 4 * negligible;
          const Pack<T, 2> changes = diagonalize<SYMMETRIC>(a, b, c, d, left, right);
          add(a, lost[m][p], changes.at[0]), add(d, lost[m][q], changes.at[1]);
          element(m, p, p) = a, element(m, p, q) = b, element(m, q, p) = c, element(m, q, q) = d;
        }
        rotations[m][pair][SIDES - 1] = right, rotations[m][pair][0] = left;
      }
      __syncthreads();
#pragma unroll
      for (u32 start = 0; start < MATRICES * CROSSINGS; start += THREADS) {
        const u32 at = start + threadIdx.x, m = at / CROSSINGS;
        if (m >= matrices) break;
        const u32 rows = at % CROSSINGS % PAIRS, columns = (rows + 1 + at % CROSSINGS / PAIRS) % PAIRS;
        const Rotation<T> left = rotations[m][rows][0], right = rotations[m][columns][SIDES - 1];
        if (left.sine == 0 && right.sine == 0) continue;
        opponents<PAIRS>(rows, round, p, q), opponents<PAIRS>(columns, round, r, s);
        T a = element(m, p, r), b = element(m, p, s), c = element(m, q, r), d = element(m, q, s);
        left.apply(a, c), left.apply(b, d), right.apply(a, b), right.apply(c, d);
        element(m, p, r) = a, element(m, p, s) = b, element(m, q, r) = c, element(m, q, s) = d;
      }
      for (u32 at = threadIdx.x; at < matrices * PAIRS * PAIRS; at += THREADS) {
        const u32 m = at / (PAIRS * PAIRS), pair = at / PAIRS % PAIRS;
        opponents<PAIRS>(pair, round, p, q);
#pragma unroll
        for (int basis = 0; basis < SIDES; basis++) {
          const Rotation<T> turn = rotations[m][pair][basis];
          if (turn.sine == 0) continue;
          T* const x = tiles[m][1 + basis] + at % PAIRS;
          T a = x[p * ODD], b = x[p * ODD + PAIRS], c = x[q * ODD], d = x[q * ODD + PAIRS];
          turn.apply(a, c), turn.apply(b, d);
          x[p * ODD] = a, x[p * ODD + PAIRS] = b, x[q * ODD] = c, x[q * ODD + PAIRS] = d;
        }
      }
      __syncthreads();
    }
    if (has_turned) atomicMax(busy_until + threadIdx.x / PAIRS, sweep + 1), atomicMax(&any_busy_until, sweep + 1);
    __syncthreads();
  }

  const auto key = [&](u32 m, int i) { return SYMMETRIC ? element(m, i, i) : -fabs(element(m, i, i)); };
  for (u32 at = threadIdx.x; at < matrices * N; at += THREADS) {
    const u32 m = at / N, i = at % N;
    u32 place = 0;
    for (int j = 0; j < N; j++) place += key(m, j) < key(m, i) || (j < i && !(key(m, j) > key(m, i)));
    order[m][place] = i;
    values[(first + m) * N + place] = (SYMMETRIC ? key(m, i) : -key(m, i)) / scale(m) + 0;
    if (i == 0) status[first + m] = busy_until[m] == MOST_SWEEPS;
  }
  __syncthreads();
  // Read by rows, the operand was the transpose, so its two bases change places.
  for (u32 at = threadIdx.x; at < matrices * N * N; at += THREADS) {
    const u32 m = at / (N * N), i = order[m][at / N % N], from = i * ODD + at % N;
    left_basis[first * N * N + at] = tiles[m][SIDES][from] * (SYMMETRIC || element(m, i, i) >= 0 ? 1 : -1) + 0;
    if (!SYMMETRIC) right_basis[first * N * N + at] = tiles[m][1][from] + 0;
  }
}

}  // namespace jacobi
#endif
