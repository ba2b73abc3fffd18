//! `./dev bench`: takes a 256-byte message, inserts a row and sends a message, with every flush on.
//! docs/speed.md explains the method.

mod chart;
mod contender;
mod link;
mod paths;
mod stage;
mod summary;
mod versus;
mod worker;

use std::path::PathBuf;

use clap::Parser;
use handfast::BoxError;

type Result<T, E = BoxError> = std::result::Result<T, E>;

#[derive(Parser)]
#[command(bin_name = "./dev bench")]
struct Settings {
    /// Run only the cases whose names start with one of these, such as `paths` or `classic/far/4`
    cases: Vec<String>,
    /// How often each contender runs in a case
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// About how long each run lasts
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// How many messages warm each JVM up
    #[arg(long, default_value_t = 30_000)]
    warm_up: usize,
    /// Where the chart goes
    #[arg(long, default_value = "target/bench.svg")]
    chart: PathBuf,
    /// Be the Handfast contender of this name
    #[arg(long, hide = true, num_args = 2)]
    worker: Vec<String>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Settings {
    fn wants(&self, case: &str) -> bool {
        let is_under = |prefix: &String| {
            format!("{case}/").starts_with(&format!("{}/", prefix.trim_end_matches('/')))
        };
        self.cases.is_empty() || self.cases.iter().any(is_under)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    if let [style, log] = settings.worker.as_slice() {
        return worker::serve(style, log).await;
    }
    let cases = || {
        paths::CASES
            .iter()
            .map(|case| case.name.to_owned())
            .chain(versus::case_names())
    };
    if !cases().any(|case| settings.wants(&case)) {
        return Err(format!(
            "no such case; the cases are {}",
            cases().collect::<Vec<_>>().join(", ")
        )
        .into());
    }
    println!("One flush takes {:.2?} on this disk.", stage::flush_time()?);
    paths::run(&settings).await?;
    let ratios = versus::run(&settings).await?;
    if !ratios.is_empty() {
        chart::draw(&settings.chart, &ratios)?;
        println!("The chart is in {}.", settings.chart.display());
    }
    Ok(())
}
