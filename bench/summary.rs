//! Medians, spreads and the tables that show them.

use std::fmt;

use crate::stage::Run;

pub const HEADINGS: &str = "Messages/s | p50 ms | p99 ms | CPU µs/message | Resident MB";

/// The median of some figures, and the least and the greatest of them.
#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub greatest: f64,
}

pub fn quantile(sorted: &[f64], fraction: f64) -> f64 {
    let place = fraction * sorted.len().saturating_sub(1) as f64;
    let at = |index: f64| sorted.get(index as usize).copied().unwrap_or(f64::NAN);
    (at(place.floor()) + at(place.ceil())) / 2.0
}

pub fn sorted(figures: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures
}

impl Spread {
    pub fn of(figures: impl Iterator<Item = f64>) -> Self {
        let figures = sorted(figures);
        let [least, median, greatest] =
            [0.0, 0.5, 1.0].map(|fraction| quantile(&figures, fraction));
        Self {
            median,
            least,
            greatest,
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (
            Self {
                median,
                least,
                greatest,
            },
            digits,
        ) = (self, f.precision().unwrap_or(0));
        write!(
            f,
            "{median:.digits$} ({least:.digits$}–{greatest:.digits$})"
        )
    }
}

pub fn rate(runs: &[Run]) -> Spread {
    Spread::of(runs.iter().map(|run| run.rate))
}

/// The cells under [`HEADINGS`].
pub fn cells(runs: &[Run]) -> String {
    let latencies = sorted(
        runs.iter()
            .flat_map(|run| run.effort.latencies.iter().copied()),
    );
    let [p50, p99] = [0.5, 0.99].map(|fraction| match quantile(&latencies, fraction) {
        micros if micros.is_nan() => "–".to_owned(),
        micros => format!("{:.1}", micros / 1e3),
    });
    let cpu = Spread::of(
        runs.iter()
            .map(|run| run.effort.cpu.as_secs_f64() * 1e6 / run.messages as f64),
    );
    let resident = Spread::of(
        runs.iter()
            .map(|run| run.effort.resident_bytes as f64 / 1e6),
    );
    format!(
        "{} | {p50} | {p99} | {:.0} | {:.0}",
        rate(runs),
        cpu.median,
        resident.median
    )
}

/// Starts a Markdown table.
pub fn print_headings(headings: &str) {
    println!(
        "\n| {headings} |\n|{}",
        "---|".repeat(headings.split('|').count())
    );
}
