//! Medians with their quartiles, and the table that shows them.

/// Times in nanoseconds, or ratios: one for each round.
#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) * percent / 100]
    }

    /// Pairs each with the other's of the same round.
    pub fn against(&self, other: &Self, pair: fn(f64, f64) -> f64) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| pair(*own, *other)).collect())
    }

    pub fn less(&self, other: &Self) -> Self {
        self.against(other, |own, other| own - other)
    }

    pub fn over(&self, other: &Self) -> Self {
        self.against(other, |own, other| own / other)
    }

    fn quartiles(&self) -> [f64; 3] {
        [25, 50, 75].map(|percent| self.percentile(percent))
    }

    pub fn as_time(&self) -> String {
        let (unit, scale) = match self.percentile(50).abs() {
            ..1e3 => ("ns", 1.0),
            1e3..1e6 => ("us", 1e3),
            _ => ("ms", 1e6),
        };
        let [low, middle, high] = self.quartiles().map(|time| rounded(time / scale));
        format!("{middle} {unit} ({low} to {high})")
    }

    pub fn as_ratio(&self) -> String {
        let [low, middle, high] = self.quartiles().map(rounded);
        format!("{middle}x ({low} to {high})")
    }
}

fn rounded(value: f64) -> String {
    let decimals = usize::from(value.abs() < 100.0) + usize::from(value.abs() < 10.0);
    format!("{value:.decimals$}")
}

/// Takes one sample of each of `count` things in every round, and changes who goes first.
pub fn in_turns(rounds: usize, count: usize, mut sample: impl FnMut(usize) -> f64) -> Vec<Samples> {
    let mut all = vec![Samples::default(); count];
    for round in 0..rounds {
        for which in (0..count).map(|place| (place + round) % count) {
            all[which].0.push(sample(which));
        }
    }
    all
}

/// Starts a table in Markdown.
pub fn heading(cells: &[&str]) {
    println!("\n| {} |\n|{}", cells.join(" | "), "---|".repeat(cells.len()));
}

pub fn row(case: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {case} | {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}
