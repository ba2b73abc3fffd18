//! `handfast status`.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use handfast_coordinator::admin::{Admin, Overview, ResourceState, State, Status};
use handfast_triggers::{Outbox, STATE_RESOURCE, Suspension};
use serde::Serialize;

use super::check_answered;
use super::render::{Advisor, Format, age, emit, field};
use crate::exit::{Code, Failure};
use crate::pipe::Output;
use crate::resources::Resources;
use crate::terminal::interruption;

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Refresh every two seconds, until interrupted
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    status: Status,
    suspended_triggers: Vec<Suspended>,
    outboxes: Vec<Outbox>,
    next: Option<String>,
}

#[derive(Serialize)]
struct Suspended {
    service: String,
    trigger: String,
    reason: String,
    age_seconds: f64,
}

pub async fn run(args: Args, resources: &Resources, advisor: &Advisor) -> Result<(), Failure> {
    let admin = resources.admin()?;
    if !args.watch {
        let (report, verdict) = look(&admin, advisor).await;
        args.format.print(&report, || describe(&report))?;
        return verdict;
    }
    let output = Output::stdout().map_err(Failure::failed)?;
    let watching = async {
        while !output.reader_has_gone() {
            let (report, _) = look(&admin, advisor).await;
            if !args.format.json {
                let is_terminal = std::io::stdout().is_terminal();
                emit(if is_terminal { CLEAR_SCREEN } else { "\n" })?;
            }
            args.format.print(&report, || describe(&report))?;
            tokio::time::sleep(REFRESH).await;
        }
        Ok(())
    };
    tokio::select! {
        () = interruption()? => Ok(()),
        ended = watching => ended,
    }
}

async fn look(admin: &Admin, advisor: &Advisor) -> (Report, Result<(), Failure>) {
    let mut overview = admin.overview().await;
    let (mut suspensions, mut outboxes) = Default::default();
    if overview.log.error.is_none() {
        match tokio::try_join!(Suspension::list(admin), Outbox::list(admin)) {
            Ok(found) => (suspensions, outboxes) = found,
            Err(error) => overview.log.error = error.find().cloned(),
        }
    }
    let mut status = overview.status();
    status.is_healthy &= suspensions.is_empty();
    let verdict = check_answered(overview.errors()).and_then(|()| match status.is_healthy {
        true => Ok(()),
        false if overview.status().is_healthy => {
            Err(Failure::new(Code::Suspended, "a trigger is suspended"))
        }
        false => Err(Failure::new(Code::InDoubt, "something needs attention")),
    });
    let suspended = suspensions.into_iter().map(|suspension| Suspended {
        service: suspension.service,
        trigger: suspension.trigger,
        reason: suspension.reason,
        age_seconds: suspension.duration.as_secs_f64(),
    });
    let next = next_command(&overview).or_else(|| next_for_outboxes(&outboxes, &status));
    let report = Report {
        status,
        suspended_triggers: suspended.collect(),
        outboxes,
        next: next.map(|arguments| advisor.command(arguments)),
    };
    (report, verdict)
}

/// What is safe and automatic comes before what takes judgement.
fn next_command(overview: &Overview) -> Option<String> {
    let cases = overview.transactions.iter();
    let troubled: Vec<_> = cases.filter(|case| case.needs_attention()).collect();
    Some(match &troubled[..] {
        _ if overview.log.is_missing => "migrate".into(),
        _ if overview.errors().next().is_some() => "doctor".into(),
        cases if cases.iter().any(|case| case.state == State::Recoverable) => "recover".into(),
        [] if overview.log.is_suspect => "log confirm".into(),
        [] => return None,
        [case] => format!("show {}", case.id),
        _ => "list".into(),
    })
}

fn next_for_outboxes(outboxes: &[Outbox], status: &Status) -> Option<String> {
    if status.coordinators.is_empty() && outboxes.iter().any(|outbox| outbox.waiting > 0) {
        return Some("recover".into());
    }
    let Outbox { resource, .. } = outboxes.iter().find(|outbox| outbox.unroutable > 0)?;
    Some(format!(
        "dead list {resource}/{}",
        Outbox::queue_for(resource)
    ))
}

fn describe(report: &Report) -> Vec<String> {
    let Report { status, .. } = report;
    let log = match (
        &status.log.error,
        status.log.id.as_deref().unwrap_or_default(),
    ) {
        (Some(error), _) if status.log.is_missing => format!("MISSING: {error}"),
        (Some(error), _) => format!("UNREACHABLE: {error}"),
        (None, id) if status.log.is_suspect => {
            format!("{id}, UNCONFIRMED since it was restored, cloned or failed over")
        }
        (None, id) => format!("{id}, ok"),
    };
    let mut services = BTreeMap::<_, usize>::new();
    for process in &status.coordinators {
        *services.entry(&process.service).or_default() += 1;
    }
    let services: Vec<_> = (services.iter())
        .map(|(service, count)| format!("{service} ({count})"))
        .collect();
    let or_unknown = |text: String| match status.log.error {
        Some(_) => "unknown".to_owned(),
        None => text,
    };
    let coordinators = match services.is_empty() {
        true => "none running".to_owned(),
        false => services.join(", "),
    };
    let mut lines = vec![
        field("log", log),
        field("coordinators", or_unknown(coordinators)),
    ];
    // The triggers' own resource is the log's database, which has its line.
    let is_news = |known: &&ResourceState| {
        known.name != STATE_RESOURCE || known.error.is_some() && status.log.error.is_none()
    };
    for resource in status.resources.iter().filter(is_news) {
        let name = &resource.name;
        let text = match (&resource.error, resource.prepared.unwrap_or_default()) {
            (Some(error), _) => format!("{name}: UNREACHABLE: {error}"),
            (None, prepared) => format!("{name}: ok, {prepared} prepared"),
        };
        lines.push(field("resource", text));
    }
    let mut in_doubt = status.in_doubt.to_string();
    if status.log.error.is_some() || status.resources.iter().any(|known| known.error.is_some()) {
        in_doubt += " that can be seen";
    }
    if let Some(oldest) = status.oldest_seconds {
        in_doubt += &format!(", the oldest for {}", age(oldest));
    }
    lines.push(field("in doubt", in_doubt));
    lines.push(field("heuristic", or_unknown(status.heuristic.to_string())));
    lines.push(field("foreign", status.foreign));
    for Outbox {
        resource,
        waiting,
        unroutable,
        ..
    } in &report.outboxes
    {
        let text = format!("{resource}: {waiting} waiting, {unroutable} unroutable");
        lines.push(field("outbox", text));
    }
    for suspended in &report.suspended_triggers {
        let Suspended {
            service,
            trigger,
            reason,
            ..
        } = suspended;
        let since = age(suspended.age_seconds);
        lines.push(field(
            "suspended",
            format_args!("{service}/{trigger}, for {since}: {reason}"),
        ));
    }
    lines.push(match &report.next {
        Some(command) => field("next", command),
        None if status.is_healthy => "healthy".into(),
        None => field(
            "next",
            "remove the cause, then resume or restart the trigger's service",
        ),
    });
    lines
}
