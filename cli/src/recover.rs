//! `handfast recover`.

use std::time::Duration;

use handfast_coordinator::admin::State;
use handfast_coordinator::{Coordinator, RecoveryReport};
use handfast_triggers::register_state_resource;
use serde_json::json;

use crate::exit::{Code, Failure};
use crate::operator::{Advisor, Format, check_answered, print_cases};
use crate::resources::Resources;
use crate::terminal::{interruption, remark, spinner};

const TICK: Duration = Duration::from_millis(500);
const RECONNECT_PAUSE: Duration = Duration::from_secs(2);
const UNRESOLVED: &str = "some transactions could not be resolved";

#[derive(clap::Args)]
pub struct Args {
    /// Say what would be done, and change nothing
    #[arg(long, conflicts_with = "watch")]
    dry_run: bool,
    /// Keep recovering until interrupted, as a sidecar
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    exporter: crate::metrics::Exporter,
}

pub async fn run(args: Args, resources: &Resources, advisor: &Advisor) -> Result<(), Failure> {
    args.exporter.start()?;
    if args.dry_run {
        return rehearse(args.format, resources, advisor).await;
    }
    if args.watch {
        return watch(args.format, resources).await;
    }
    let recovery = resources.coordinate(async |coordinator| {
        register_state_resource(coordinator);
        let working = spinner("recovering");
        let show = |committed, rolled_back| {
            working.set_message(tally(committed, rolled_back));
            Ok(())
        };
        let report = tokio::select! {
            report = coordinator.recover() => report?,
            failure = follow(coordinator, show) => return Err(failure),
        };
        if report.is_clean() {
            for broker in resources.brokers() {
                broker.flush().await?;
            }
        }
        Ok(report)
    });
    let report = recovery.await?;
    args.format.print(&report, || describe(&report))?;
    let silent = report.unreachable.iter();
    check_answered(silent.map(|(name, error)| (format!("resource {name}"), error)))?;
    if report.is_clean() {
        return Ok(());
    }
    let hint = format!("{} says what each is waiting for", advisor.command("list"));
    Err(Failure::new(Code::InDoubt, UNRESOLVED).note(hint))
}

fn tally(committed: u64, rolled_back: u64) -> String {
    format!("branches committed: {committed}, rolled back: {rolled_back}")
}

fn describe(report: &RecoveryReport) -> Vec<String> {
    let mut lines = vec![tally(report.committed, report.rolled_back)];
    for transaction in &report.in_doubt {
        lines.push(format!(
            "in doubt: {}: {}",
            transaction.id, transaction.reason
        ));
    }
    for id in &report.damaged {
        lines.push(format!(
            "damaged: {id}: a branch was finished against the decision"
        ));
    }
    if report.is_clean() {
        lines.push("every resource answered, and nothing is in doubt".into());
    }
    lines
}

async fn rehearse(format: Format, resources: &Resources, advisor: &Advisor) -> Result<(), Failure> {
    let mut overview = resources.admin()?.overview().await;
    overview
        .transactions
        .retain(|case| case.state != State::Foreign);
    print_cases(format, &overview, advisor)?;
    check_answered(overview.errors())?;
    let mut states = overview.transactions.iter().map(|case| case.state);
    if states.all(|state| matches!(state, State::Recoverable | State::Running)) {
        return Ok(());
    }
    Err(Failure::new(
        Code::InDoubt,
        "some transactions would stay unresolved",
    ))
}

async fn watch(format: Format, resources: &Resources) -> Result<(), Failure> {
    let mut interrupted = std::pin::pin!(interruption()?);
    loop {
        let watching = resources.coordinate(async |coordinator| {
            register_state_resource(coordinator);
            let print = |committed, rolled_back| {
                let totals = json!({ "committed": committed, "rolled_back": rolled_back });
                format.print(&totals, || vec![tally(committed, rolled_back)])
            };
            tokio::select! {
                () = &mut interrupted => Ok(()),
                failure = follow(coordinator, print) => Err(failure),
            }
        });
        // A sidecar may well start before the log does.
        match watching.await {
            Err(failure) if failure.code == Code::Unavailable => remark(failure.message),
            ended => return ended,
        }
        tokio::select! {
            () = &mut interrupted => return Ok(()),
            () = tokio::time::sleep(RECONNECT_PAUSE) => {}
        }
    }
}

/// Reports recovery's totals at once and whenever they change, until that fails.
async fn follow(
    coordinator: &Coordinator,
    report: impl Fn(u64, u64) -> Result<(), Failure>,
) -> Failure {
    let mut reported = None;
    loop {
        let totals = coordinator.recovered();
        if reported.replace(totals) != Some(totals)
            && let Err(failure) = report(totals.0, totals.1)
        {
            return failure;
        }
        tokio::time::sleep(TICK).await;
    }
}
