//! `handfast doctor`.

use handfast_coordinator::admin::Level;

use super::render::{Format, field, word};
use crate::exit::{Code, Failure};
use crate::resources::Resources;
use crate::terminal::spinner;

pub async fn run(format: Format, resources: &Resources) -> Result<(), Failure> {
    let working = spinner("checking");
    let checkups = resources
        .builder(|participant| participant)
        .admin()?
        .doctor()
        .await;
    drop(working);
    format.print(&checkups, || {
        let mut lines = Vec::new();
        for checkup in &checkups {
            lines.push(checkup.subject.clone());
            for finding in &checkup.findings {
                lines.push(field(
                    &format!("  {}", word(finding.level)),
                    &finding.message,
                ));
                lines.extend(finding.fix.iter().map(|fix| field("    fix", fix)));
            }
        }
        lines
    })?;
    let findings = checkups.iter().flat_map(|checkup| &checkup.findings);
    match findings.map(|finding| finding.level).max() {
        Some(Level::Failure) => Err(Failure::usage("a server's set-up must change")),
        Some(Level::Unreachable) => Err(Failure::new(Code::Unavailable, "a server did not answer")),
        Some(Level::Warning | Level::Ok) | None => Ok(()),
    }
}
