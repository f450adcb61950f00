//! The finished profile, with names in place of addresses. Every view is made from it.

use crate::books::{Books, Measure};
use crate::code::{Code, Function, Symbols};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// When a measure's total over all followed processes was greatest.
    Peak,
    /// When each process ended, or else the profile did.
    End,
}

impl Moment {
    pub const ALL: [Self; 2] = [Self::Peak, Self::End];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Peak => "peak",
            Self::End => "end",
        }
    }
}

pub struct Row {
    /// The process's name, a mark if the stack is cut short, and the functions, outermost first.
    pub path: Vec<Function>,
    pub is_cut: bool,
    /// By measure, then by moment.
    pub bytes: [[u64; 2]; 3],
}

impl Row {
    pub const fn at(&self, measure: Measure, moment: Moment) -> u64 {
        self.bytes[measure as usize][moment as usize]
    }

    /// The path without what stands before the functions.
    pub fn functions(&self) -> &[Function] {
        &self.path[1 + usize::from(self.is_cut)..]
    }
}

pub struct Report {
    pub rows: Vec<Row>,
    pub has_samples: bool,
    /// Each way in which this profile is less than whole.
    pub warnings: Vec<String>,
}

/// A sum that no process can make overflow.
pub fn sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

impl Report {
    pub fn new(books: &Books, code: &Code, lost_events: u64) -> Self {
        let mut symbols = Symbols::new(code);
        let rows = code.stacks.iter().filter_map(|(stack, number)| {
            let bytes = books.tallies.each_ref().map(|it| it.at_peak_and_end(*number).into());
            (bytes != [[0; 2]; 3]).then(|| {
                let mut path = vec![Function::named(&stack.process)];
                path.extend(stack.is_cut.then(|| Function::named("[cut short]")));
                path.extend(symbols.functions(stack));
                Row { path, is_cut: stack.is_cut, bytes }
            })
        });
        let mut report =
            Self { rows: rows.collect(), has_samples: books.has_samples, warnings: Vec::new() };
        report.warn(lost_events + code.lost(), books.has_lagged);
        report
    }

    pub fn total(&self, measure: Measure, moment: Moment) -> u64 {
        sum(self.rows.iter().map(|row| row.at(measure, moment)))
    }

    fn warn(&mut self, lost: u64, has_lagged: bool) {
        let cut_percent = |(measure, moment)| {
            let cut = self.rows.iter().filter(|row| row.is_cut).map(|row| row.at(measure, moment));
            (u128::from(sum(cut)) * 100).div_ceil(self.total(measure, moment).max(1).into())
        };
        let views = Measure::ALL.into_iter().flat_map(|it| Moment::ALL.map(|moment| (it, moment)));
        if let Some(percent @ 1..) = views.map(cut_percent).max() {
            self.warnings.push(format!(
                "stacks are cut short for up to {percent}% of the memory: they are too deep, or \
                 pass through code with no unwind tables and no frame pointers \
                 (-fno-omit-frame-pointer)"
            ));
        }
        if has_lagged {
            let text = "the profiler fell behind, so it took fewer samples and stacks for a while";
            self.warnings.push(text.into());
        }
        if lost > 0 {
            self.warnings.push(format!("{lost} events were lost, so figures may be wrong"));
        }
    }
}
