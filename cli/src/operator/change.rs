//! `handfast resolve`, `forget` and `log`: show the consequences, ask, and leave a record.

use std::io::{self, IsTerminal};

use clap::Subcommand;
use handfast_coordinator::admin::{Action, Decision};

use super::list::deed;
use super::render::{Format, one_line};
use crate::exit::Failure;
use crate::resources::Resources;
use crate::terminal::{remark, spinner};

#[derive(clap::Args)]
pub struct ResolveArgs {
    #[command(flatten)]
    way: Way,
    #[command(flatten)]
    transactions: ForgetArgs,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Way {
    /// Commit the prepared branches
    #[arg(long)]
    commit: bool,
    /// Roll the prepared branches back
    #[arg(long)]
    rollback: bool,
}

#[derive(clap::Args)]
pub struct ForgetArgs {
    /// Transactions' ids, or unambiguous prefixes of them
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Subcommand)]
pub enum LogCommand {
    /// Trust a log that was restored or failed over, so that recovery decides again
    Confirm(Consent),
    /// Mark a log as restored, where it cannot notice that by itself
    Distrust(Consent),
    /// Give a cloned log its own id, so that it leaves the original's branches alone
    NewId(Consent),
    /// Print who did any of these, when and why
    History(Format),
}

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Go on although the change cannot be shown to be safe
    #[arg(long)]
    force: bool,
    /// Why, for the audit record
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Who, for the audit record [default: $SUDO_USER or $USER]
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn resolve(args: ResolveArgs, resources: &Resources) -> Result<(), Failure> {
    let ForgetArgs { ids, consent } = args.transactions;
    let decision = match args.way.commit {
        true => Decision::Commit,
        false => Decision::Abort,
    };
    change(Action::Resolve(ids, decision), consent, resources).await
}

pub async fn forget(args: ForgetArgs, resources: &Resources) -> Result<(), Failure> {
    change(Action::Forget(args.ids), args.consent, resources).await
}

pub async fn log(command: LogCommand, resources: &Resources) -> Result<(), Failure> {
    match command {
        LogCommand::Confirm(consent) => change(Action::ConfirmLog, consent, resources).await,
        LogCommand::Distrust(consent) => change(Action::DistrustLog, consent, resources).await,
        LogCommand::NewId(consent) => change(Action::NewLogId, consent, resources).await,
        LogCommand::History(format) => {
            let records = resources.admin()?.log_audit().await?;
            format.print(&records, || records.iter().map(deed).collect())
        }
    }
}

async fn change(action: Action, consent: Consent, resources: &Resources) -> Result<(), Failure> {
    let admin = resources.admin()?;
    let plan = admin.plan(action, consent.force).await?;
    let mut reason = consent.reason;
    if !consent.yes {
        confirm(&plan.consequences)?;
        if reason.is_none() && io::stdin().is_terminal() {
            reason = Some(ask("Why, for the audit record?")?);
        }
    }
    let reason = reason.filter(|reason| !reason.is_empty());
    let reason = reason.as_deref().unwrap_or("no reason given");
    let login = || {
        ["SUDO_USER", "USER"]
            .iter()
            .find_map(|name| std::env::var(name).ok())
    };
    let operator = consent
        .by
        .or_else(login)
        .unwrap_or_else(|| "an unnamed user".into());
    let working = spinner("applying");
    admin.apply(&plan, &operator, reason).await?;
    drop(working);
    consent.format.print(&plan, || {
        let unseen = plan.consequences.iter().filter(|_| consent.yes).cloned();
        unseen.chain(["done".to_owned()]).collect()
    })
}

/// Fails unless the answer is yes.
pub fn confirm(consequences: &[String]) -> Result<(), Failure> {
    consequences.iter().for_each(|line| remark(one_line(line)));
    match &*ask("Go on? [y/N]")?.to_lowercase() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::failed("nothing was done; in a script, pass --yes")),
    }
}

fn ask(question: &str) -> Result<String, Failure> {
    remark(question);
    let mut answer = String::new();
    io::stdin()
        .read_line(&mut answer)
        .map_err(Failure::failed)?;
    Ok(answer.trim().to_owned())
}
