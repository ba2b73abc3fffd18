//! `./dev bench`: takes a 256-byte message, inserts a row and sends a message, with every flush on.
//! docs/speed.md explains the method.

mod chart;
mod contender;
mod features;
mod job;
mod link;
mod paths;
mod peers;
mod queue;
mod saturation;
mod service;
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
    /// How many messages are in each of the runs that warm a JVM up, until its CPU time settles
    #[arg(long, default_value_t = 15_000)]
    warm_up: usize,
    /// Try Narayana with every mix of store, CMR and async prepare, and not only the best so far
    #[arg(long)]
    every_mix: bool,
    /// Run only the contender of this name, such as `handler`, for a profiler. It can be repeated
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// How long `queue/soak` keeps its backlog of a million
    #[arg(long, default_value_t = 10)]
    soak_minutes: u32,
    /// Where the chart goes
    #[arg(long, default_value = "target/bench.svg")]
    chart: PathBuf,
    /// Be the contender of this name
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
        return contender::serve(style, log).await;
    }
    let mut cases = Vec::from(["queue/latency", "queue/soak", "saturation"].map(String::from));
    cases.extend(paths::CASES.iter().map(|case| case.name.to_owned()));
    cases.extend(versus::cases().into_iter().map(|case| case.name));
    cases.extend(features::case_names());
    if !cases.iter().any(|case| settings.wants(case)) {
        return Err(format!("no such case; the cases are {}", cases.join(", ")).into());
    }
    println!("One flush takes {:.2?} on this disk.", stage::flush_time()?);
    paths::run(&settings).await?;
    features::run(&settings).await?;
    if settings.wants("queue/latency") {
        queue::latency().await?;
    }
    if settings.wants("queue/soak") {
        queue::soak(settings.soak_minutes).await?;
    }
    if settings.wants("saturation") {
        saturation::run(&settings).await?;
    }
    let ratios = versus::run(&settings).await?;
    if !ratios.is_empty() {
        chart::draw(&settings.chart, &ratios)?;
        println!("The chart is in {}.", settings.chart.display());
    }
    Ok(())
}
