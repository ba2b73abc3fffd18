//! `handfast recover`.

use handfast_coordinator::ErrorKind;

use crate::exit::{Code, Failure};
use crate::resources::Resources;
use crate::terminal::say;

pub async fn run(resources: &Resources) -> Result<(), Failure> {
    let recovery = resources.coordinate(async |coordinator| {
        handfast_triggers::register_state_resource(coordinator);
        Ok(coordinator.recover().await?)
    });
    let report = recovery.await?;
    say(format_args!(
        "branches committed: {}, rolled back: {}",
        report.committed, report.rolled_back
    ));
    for transaction in &report.in_doubt {
        say(format_args!(
            "in doubt: {}: {}",
            transaction.id, transaction.reason
        ));
    }
    for id in &report.damaged {
        say(format_args!(
            "damaged: {id}: a branch was finished against the decision"
        ));
    }
    if report.is_clean() {
        say("every resource answered, and nothing is in doubt");
        return Ok(());
    }
    let Some((_, first)) = report.unreachable.first() else {
        return Err(Failure::new(
            Code::InDoubt,
            "some transactions could not be resolved",
        ));
    };
    let code = match first.kind() {
        ErrorKind::Setup => Code::Usage,
        _ => Code::Unavailable,
    };
    let failure = Failure::new(code, "some resources could not be asked what they hold");
    Err(report
        .unreachable
        .iter()
        .fold(failure, |failure, (name, error)| {
            failure.note(format!("resource {name}: {error}"))
        }))
}
