//! `handfast list` and `handfast show`.

use handfast_coordinator::admin::{AuditRecord, BranchView, Case, Overview, State};

use super::check_answered;
use super::render::{Advisor, Format, age, field, word};
use crate::exit::Failure;
use crate::resources::Resources;

#[derive(clap::Args)]
pub struct ShowArgs {
    /// A transaction's id, or an unambiguous prefix of it
    id: String,
    #[command(flatten)]
    format: Format,
}

pub async fn list(format: Format, resources: &Resources, advisor: &Advisor) -> Result<(), Failure> {
    let overview = resources.admin()?.overview().await;
    print_cases(format, &overview, advisor)?;
    check_answered(overview.errors())
}

pub fn print_cases(format: Format, overview: &Overview, advisor: &Advisor) -> Result<(), Failure> {
    format.print(overview, || {
        let mut lines = Vec::new();
        for case in &overview.transactions {
            lines.extend(describe(case, advisor));
            lines.push(String::new());
        }
        for (server, error) in overview.errors() {
            lines.push(format!(
                "{server} is UNREACHABLE, so there may be more: {error}"
            ));
        }
        if overview.log.is_suspect {
            lines.push(format!(
                "the log was restored, cloned or failed over; {} shows what trusting it would do",
                advisor.command("log confirm")
            ));
        }
        lines.push(format!(
            "transactions listed: {}",
            overview.transactions.len()
        ));
        lines
    })
}

pub async fn show(args: ShowArgs, resources: &Resources, advisor: &Advisor) -> Result<(), Failure> {
    let detail = resources.admin()?.show(&args.id).await?;
    args.format.print(&detail, || {
        let mut lines = describe(&detail.case, advisor);
        lines.extend(
            detail
                .outcome
                .map(|outcome| field("  outcome", word(outcome))),
        );
        lines.extend(
            detail
                .audit
                .iter()
                .map(|record| field("  audit", deed(record))),
        );
        lines
    })?;
    check_answered(detail.errors())
}

pub fn deed(record: &AuditRecord) -> String {
    let AuditRecord {
        at,
        action,
        operator,
        role,
        reason,
        ..
    } = record;
    let failed = if record.is_done {
        ""
    } else {
        " (not completed)"
    };
    format!("{at} {action}{failed} by {operator} as role {role}: {reason}")
}

fn describe(case: &Case, advisor: &Advisor) -> Vec<String> {
    let since = case
        .age_seconds
        .map(|seconds| format!(", {} old", age(seconds)));
    let mut lines = vec![format!(
        "{}  {}{}",
        case.id,
        word(case.state),
        since.unwrap_or_default()
    )];
    let owner = match &case.owner {
        Some(owner) if owner.is_alive => format!("{}, alive", owner.service),
        Some(owner) => format!("{}, dead", owner.service),
        None => case.manager.clone(),
    };
    lines.push(field("  owner", owner));
    if case.state != State::Foreign {
        lines.push(field(
            "  decision",
            case.decision.map_or("none seen".into(), word),
        ));
    }
    lines.extend(case.branches.iter().flat_map(describe_branch));
    lines.extend(
        case.last_error
            .iter()
            .map(|error| field("  last error", error)),
    );
    lines.push(field("  why", &case.explanation));
    lines.extend(advisor.remedy(case).map(|remedy| field("  next", remedy)));
    lines
}

fn describe_branch(branch: &BranchView) -> Vec<String> {
    let mut text = format!("{}: {}", branch.resource, word(branch.state));
    text.extend(branch.name.iter().map(|name| format!(" as {name}")));
    text.extend(branch.error.iter().map(|error| format!(": {error}")));
    let mut lines = vec![field("  branch", text)];
    if !branch.locks.is_empty() {
        lines.push(field("    holds", branch.locks.join(", ")));
    }
    for session in &branch.blocks {
        let mut text = format!("pid {}", session.pid);
        text.extend(session.user.iter().map(|user| format!(", role {user}")));
        text.extend(session.application.iter().map(|name| format!(", {name}")));
        text.extend(
            session
                .waited_seconds
                .map(|seconds| format!(", for {}", age(seconds))),
        );
        lines.push(field("    blocks", text));
    }
    lines
}
