//! Fits costs, none of them negative, to a few measured times.

/// A time, and how much of each cost went into it.
pub(super) struct Row<const N: usize> {
    pub amounts: [f64; N],
    /// What the costs must explain.
    pub seconds: f64,
    /// The whole time of which that is a part. Errors count relative to it.
    pub whole: f64,
}

/// With fewer rows than costs, it fits only the first ones.
pub(super) fn fit<const N: usize>(rows: &[Row<N>]) -> Option<[f64; N]> {
    const ROUNDING: f64 = 1e-9;
    let error = |costs: &[f64; N]| -> f64 {
        let miss = |row: &Row<N>| (dot(&row.amounts, costs) - row.seconds) / row.whole;
        rows.iter().map(|row| miss(row).powi(2)).sum()
    };
    // So few costs that every choice of those above zero can be tried.
    let choices = (1..1usize << N.min(rows.len())).filter_map(|chosen| solve(rows, chosen));
    // Where the rows cannot tell two costs apart, rounding must not pick the later one.
    choices.reduce(|best, next| if error(&next) < error(&best) - ROUNDING { next } else { best })
}

/// The normal equations, by Gauss-Jordan elimination, for the costs whose bit is set in `chosen`.
fn solve<const N: usize>(rows: &[Row<N>], chosen: usize) -> Option<[f64; N]> {
    const DEPENDENT: f64 = 1e-9;
    let used = || (0..N).filter(|cost| chosen >> cost & 1 == 1);
    let (mut matrix, mut costs) = ([[0.0; N]; N], [0.0; N]);
    for Row { amounts, seconds, whole } in rows {
        for i in used() {
            costs[i] += amounts[i] * seconds / (whole * whole);
            used().for_each(|j| matrix[i][j] += amounts[i] * amounts[j] / (whole * whole));
        }
    }
    let scales: [f64; N] = std::array::from_fn(|i| matrix[i][i]);
    for pivot in used() {
        if matrix[pivot][pivot] <= DEPENDENT * scales[pivot] {
            return None;
        }
        for row in used().filter(|&row| row != pivot) {
            let factor = matrix[row][pivot] / matrix[pivot][pivot];
            used().for_each(|column| matrix[row][column] -= factor * matrix[pivot][column]);
            costs[row] -= factor * costs[pivot];
        }
    }
    used().for_each(|i| costs[i] /= matrix[i][i]);
    costs.iter().all(|cost| cost.is_finite() && *cost >= 0.0).then_some(costs)
}

fn dot<const N: usize>(a: &[f64; N], b: &[f64; N]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
