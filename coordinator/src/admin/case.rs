//! Putting one transaction into words. What recovery will do comes from its own [`triage`].

use std::sync::Arc;

use super::survey::{Books, Held};
use super::{BranchState, BranchView, Case, Decision, State, foreign};
use crate::log::{COMMIT_GRACE, Dossier};
use crate::protocol::Verdict;
use crate::recovery::{Triage, reach, triage};
use crate::resource::Resource;
use crate::{LogId, ResourceError};

pub(super) fn describe(
    id: String,
    books: Option<&Books>,
    resources: &[Arc<Resource>],
    dossier: Option<&Dossier>,
    held: &[Held],
) -> Case {
    let ages = held.iter().filter_map(|held| held.prepared.age);
    let mut case = Case {
        id,
        manager: held
            .first()
            .map_or_else(String::new, |held| foreign::manager(&held.prepared.id)),
        state: State::Foreign,
        decision: None,
        owner: None,
        age_seconds: ages.max().map(|age| age.as_secs_f64()),
        explanation: "it is not this log's, so recovery leaves it to its own manager".into(),
        last_error: None,
        branches: held.iter().map(prepared).collect(),
    };
    match (books, dossier) {
        (Some(books), Some(dossier))
            if held.iter().all(|held| held.log() == Some(books.log.id)) =>
        {
            describe_ours(&mut case, books, resources, dossier, held);
        }
        (None, _) if held.iter().any(|held| held.log().is_some()) => {
            case.state = State::Waiting;
            case.explanation = "recovery waits for the log, which cannot be read".into();
        }
        _ => {}
    }
    case
}

fn describe_ours(
    case: &mut Case,
    books: &Books,
    resources: &[Arc<Resource>],
    dossier: &Dossier,
    held: &[Held],
) {
    let standing = &dossier.standing;
    case.manager = "Handfast".into();
    case.owner = books.owners.of(standing.id);
    let ages = case.age_seconds.into_iter().chain(dossier.age_seconds);
    case.age_seconds = ages.reduce(f64::max);
    if let Some(record) = &standing.record {
        case.decision = Some(record.row.decision);
        case.last_error.clone_from(&record.last_error);
        for entry in &record.entries {
            if held.iter().any(|held| held.entry_name() == entry.resource) {
                continue;
            }
            let error = reach(books.log.id, resources, standing.id, entry).err();
            let error = error.filter(|_| !record.confirmed.contains(&entry.resource));
            let state = match error {
                Some(_) => BranchState::Unknown,
                None => BranchState::Finished,
            };
            case.branches.push(branch(&entry.resource, state, error));
        }
    }
    for resource in &dossier.damaged {
        case.branches.retain(|branch| branch.resource != *resource);
        case.branches
            .push(branch(resource, BranchState::Damaged, None));
    }
    case.branches.sort_by(|a, b| a.resource.cmp(&b.resource));
    (case.state, case.explanation) = assess(case, books.log.id, resources, dossier, held);
}

fn assess(
    case: &Case,
    log: LogId,
    resources: &[Arc<Resource>],
    dossier: &Dossier,
    held: &[Held],
) -> (State, String) {
    let standing = &dossier.standing;
    if !dossier.damaged.is_empty() {
        let (meant, was) = match case.decision {
            Some(Decision::Commit) => ("committed", "rolled back"),
            _ => ("rolled back", "committed"),
        };
        let damaged = dossier.damaged.join(", ");
        let text = format!(
            "it {meant}, but on {damaged} someone {was} its branch, or finished it in a way that \
             the resource does not disclose; the data there needs repair by hand"
        );
        return (State::Damaged, text);
    }
    let unacknowledged = standing.owner.filter(|owner| !owner.has_acknowledged);
    let is_owner_at_work = unacknowledged.is_some_and(|owner| owner.is_alive);
    let is_unseen = |branch: &BranchView| branch.state == BranchState::Unknown;
    // A live owner confirms its own branches, and says so with its next renewal.
    let is_unconfirmed = unacknowledged.is_some()
        && (standing.record.as_ref()).is_some_and(|record| !record.is_finished())
        && (!is_owner_at_work || case.branches.iter().any(is_unseen));
    if held.is_empty() && !is_unconfirmed {
        return (State::Finished, epitaph(dossier, is_owner_at_work).into());
    }
    if is_owner_at_work && case.age_seconds < Some(COMMIT_GRACE.as_secs_f64()) {
        return (State::Running, "its owner is finishing it".into());
    }
    let names: Vec<_> = held.iter().map(|held| held.resource.name()).collect();
    let names = names.join(", ");
    let text = match triage(log, resources, standing.clone()) {
        Triage::Leave(Verdict::HandsOff | Verdict::AskOperator, reason) => {
            let text = format!("recovery will not decide it: {reason}");
            return (State::NeedsOperator, text);
        }
        Triage::Leave(_, reason) => return (State::Waiting, reason),
        Triage::Commit(record) => {
            let named =
                |held: &Held| (record.entries.iter()).any(|e| e.resource == held.entry_name());
            if !held.iter().all(named) {
                let text = "it committed, but has a prepared branch that its row does not name";
                return (State::NeedsOperator, text.into());
            } else if held.is_empty() {
                "it committed; recovery will confirm that its branches did".into()
            } else {
                format!("it committed; recovery will commit it on {names}")
            }
        }
        Triage::Abort if case.decision.is_some() => {
            format!("it was aborted; recovery will roll it back on {names}")
        }
        Triage::Abort => {
            format!("its owner left it undecided; recovery will roll it back on {names}")
        }
    };
    (State::Recoverable, text)
}

/// What is known of a transaction with no prepared branch in sight.
fn epitaph(dossier: &Dossier, is_owner_at_work: bool) -> &'static str {
    match dossier.standing.facts().row {
        Some(row) if row.decision == Decision::Commit => "it committed",
        Some(row) if row.is_certain => "it rolled back",
        Some(_) => {
            "recovery wrote an abort row, but possibly after the transaction had committed and \
             been forgotten; only the data can tell"
        }
        None if is_owner_at_work => "its owner is alive and has not reported its end yet",
        None => {
            "the log has no row for it, which does not mean that it rolled back: one-phase \
             commits and old commits have none either; only the data can tell"
        }
    }
}

fn prepared(held: &Held) -> BranchView {
    BranchView {
        name: Some(foreign::name(&held.prepared.id)),
        locks: held.holding.locks.clone(),
        blocks: held.holding.blocks.clone(),
        ..branch(held.resource.name(), BranchState::Prepared, None)
    }
}

fn branch(resource: &str, state: BranchState, error: Option<ResourceError>) -> BranchView {
    BranchView {
        resource: resource.to_owned(),
        state,
        name: None,
        error,
        locks: Vec::new(),
        blocks: Vec::new(),
    }
}
