//! `handfast chaos`.

use std::path::PathBuf;
use std::time::Duration;

use handfast_chaos::campaign::{
    Breach, BrokerKind, Bug, Campaign, DatabaseKind, Mode, Report, name_of,
};

use crate::exit::{Code, Failure};
use crate::terminal::{interruption, say};

#[derive(clap::Args)]
pub struct Args {
    /// The brokers, with commas between
    #[arg(
        long,
        value_delimiter = ',',
        ignore_case = true,
        default_value = "postgres"
    )]
    broker: Vec<BrokerKind>,
    /// The databases, with commas between. Each pair gets a run
    #[arg(
        long,
        value_delimiter = ',',
        ignore_case = true,
        default_value = "postgres"
    )]
    db: Vec<DatabaseKind>,
    /// Chooses the first run's schedule, and goes up by one for each run [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long each run's faults last, as in 90s or 5m
    #[arg(long, default_value = "45s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Also go on until each run has handled this many messages
    #[arg(long, value_name = "N", default_value_t = 0)]
    messages: u64,
    /// Also go on until each run has fired this many faults
    #[arg(long, value_name = "N", default_value_t = 0)]
    faults: u64,
    /// When messages are acknowledged
    #[arg(long, ignore_case = true, default_value = "xa")]
    mode: Mode,
    /// Plant a bug, to see the checker catch it
    #[arg(long, value_name = "BUG", ignore_case = true)]
    plant: Option<Bug>,
    /// Where each run's timeline goes, and the evidence of a failure
    #[arg(long, value_name = "FOLDER", default_value = "handfast-chaos")]
    out: PathBuf,
    /// Keep the evidence of runs that pass, too
    #[arg(long)]
    keep: bool,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let interrupted = interruption()?;
    // Dropping the campaign's future is what stops its servers and removes their folders.
    tokio::select! {
        outcome = run_pairs(args) => outcome,
        () = interrupted => Err(Failure::new(Code::Interrupted, "interrupted; the campaign's servers are gone")),
    }
}

async fn run_pairs(args: Args) -> Result<(), Failure> {
    let program = std::env::current_exe().map_err(Failure::failed)?;
    let pairs = args
        .broker
        .iter()
        .flat_map(|&broker| args.db.iter().map(move |&database| (broker, database)));
    let pairs: Vec<_> = pairs
        .filter(|(broker, database)| database.suits(*broker))
        .collect();
    if pairs.is_empty() {
        return Err(Failure::usage(
            "--db broker needs --broker postgres: no other broker has a database",
        ));
    }
    let mut seed = args.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let mut reports = Vec::new();
    for (broker, database) in pairs {
        let campaign = Campaign {
            program: program.clone(),
            folder: args
                .out
                .join(format!("{}-{}-{seed}", name_of(broker), name_of(database))),
            keeps_evidence: args.keep,
            broker,
            database,
            mode: args.mode,
            bug: args.plant,
            seed,
            duration: args.duration,
            messages: args.messages,
            faults: args.faults,
        };
        say(format_args!("$ {}", campaign.command()));
        let report = campaign.run().await?;
        say(format_args!("{report}\n"));
        reports.push(report);
        seed = seed.wrapping_add(1);
    }
    if reports.len() > 1 {
        sum_up(&reports);
    }
    match reports.iter().filter(|report| !report.is_clean()).count() {
        0 => Ok(()),
        failed => Err(Failure::failed(format!(
            "the checker failed {failed} of {} runs",
            reports.len()
        ))),
    }
}

fn sum_up(reports: &[Report]) {
    let total = |figure: fn(&Report) -> u64| reports.iter().map(figure).sum::<u64>();
    say(format_args!(
        "{} runs: {} messages, {} faults, {} lost, {} duplicated.",
        reports.len(),
        total(|report| report.findings.messages),
        total(Report::fault_count),
        total(|report| report.findings.count(Breach::Lost) as u64),
        total(|report| report.findings.count(Breach::Duplicated) as u64),
    ));
}
