//! A trigger's background work: its turn, its monitor, expiry, and its record for operators.

use std::time::Duration;

use handfast_coordinator::{Error, ErrorKind, Isolation, Options};
use tokio::time::{sleep, timeout};

use crate::burial::{Burial, Detail};
use crate::condition::Join;
use crate::control::{Control, Phase};
use crate::dead_letter::clipped;
use crate::handler::contained;
use crate::runtime::Runtime;
use crate::state::STOPPED;
use crate::{Fault, Status};

const TURN_INTERVAL: Duration = Duration::from_millis(500);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);
const TIDY_INTERVAL: Duration = Duration::from_secs(30);
const RECORD_RETRY: Duration = Duration::from_secs(1);
const EXPIRY_BATCH: usize = 64;

/// Never returns.
pub(crate) async fn run(runtime: &Runtime) {
    tokio::join!(
        keep_turn(runtime),
        keep_monitoring(runtime),
        keep_expiring_joins(runtime),
        keep_tidying(runtime),
        keep_recording(runtime),
    );
}

pub(crate) async fn farewell(runtime: &Runtime) {
    let reason = suspension(runtime);
    let record = runtime.state.record_suspension(reason.as_deref());
    report(runtime, record.await);
    if runtime.settings.is_serial() {
        report(runtime, runtime.state.give_up_turn().await);
    }
    runtime.state.close().await;
}

/// An outage is reported by the workers, and whatever failed here is tried again.
fn report<T>(runtime: &Runtime, result: Result<T, Error>) -> Option<T> {
    let trigger = runtime.name();
    let reported = result.inspect_err(|error| match error.kind() {
        ErrorKind::Setup | ErrorKind::Permanent => {
            tracing::warn!(trigger, %error, "cannot keep the trigger's state")
        }
        _ => tracing::debug!(trigger, %error, "cannot keep the trigger's state"),
    });
    reported.ok()
}

async fn keep_turn(runtime: &Runtime) {
    while runtime.settings.is_serial() {
        let phase = runtime.control.borrow().phase.clone();
        tend_turn(runtime).await;
        let _ = timeout(TURN_INTERVAL, runtime.until(|now| now.phase != phase)).await;
    }
}

/// A serial trigger wants the turn while it runs, and lets another replica have it otherwise.
pub(crate) async fn tend_turn(runtime: &Runtime) {
    if !runtime.settings.is_serial() {
        return;
    }
    if runtime.control.borrow().phase != Phase::Running {
        let lets_go = runtime.control.send_if_modified(|control| {
            let lets_go = control.has_turn && control.busy == 0;
            control.has_turn &= !lets_go;
            lets_go
        });
        if lets_go {
            while report(runtime, runtime.state.give_up_turn().await).is_none() {
                sleep(TURN_INTERVAL).await;
            }
        }
        return;
    }
    match runtime.state.take_turn().await {
        Ok(owners) => drop(runtime.control.send_if_modified(|control| {
            let is_change = control.has_turn != owners.is_some();
            control.has_turn = owners.is_some();
            control.past_owners = owners.unwrap_or_default();
            is_change
        })),
        Err(error) if error.kind() == ErrorKind::Setup => runtime.fail(error),
        Err(error) => drop(report::<()>(runtime, Err(error))),
    }
}

async fn keep_monitoring(runtime: &Runtime) {
    let Some(monitor) = &runtime.settings.monitor else {
        return;
    };
    let is_exhausted = |phase: &Phase| matches!(phase, Phase::Exhausted(_));
    loop {
        runtime.until(|control| is_exhausted(&control.phase)).await;
        sleep(monitor.interval).await;
        let is_back = tokio::select! {
            answer = contained(async { Ok((monitor.is_back)().await) }) => answer.unwrap_or(false),
            () = runtime.until(|control| !is_exhausted(&control.phase)) => false,
        };
        runtime.control.send_if_modified(|control| {
            let resumes = is_back && is_exhausted(&control.phase);
            if resumes {
                control.phase = Phase::Running;
            }
            resumes
        });
    }
}

async fn keep_expiring_joins(runtime: &Runtime) {
    let mut conditions = runtime.settings.routes.iter();
    if !conditions.any(|(condition, _)| matches!(condition.join, Join::All(_))) {
        return;
    }
    loop {
        runtime.until(|control| control.may_work()).await;
        if report(runtime, expire_joins(runtime).await).is_none_or(|count| count == 0) {
            sleep(EXPIRY_INTERVAL).await;
        }
    }
}

/// Returns how many messages it dead-lettered.
async fn expire_joins(runtime: &Runtime) -> Result<u64, Error> {
    if !runtime.state.has_expired_joins().await? {
        return Ok(0);
    }
    let (mut limit, mut detail) = (EXPIRY_BATCH, Detail::Full);
    loop {
        match bury_expired_joins(runtime, limit, detail).await {
            Err(error) if matches!(error.kind(), ErrorKind::Permanent | ErrorKind::Setup) => {
                if std::mem::replace(&mut limit, 1) == 1 {
                    detail = detail.less().ok_or(error)?;
                }
            }
            outcome => return outcome,
        }
    }
}

async fn bury_expired_joins(runtime: &Runtime, limit: usize, detail: Detail) -> Result<u64, Error> {
    let options = Options::default().isolation(Isolation::ReadCommitted);
    let tx = runtime.coordinator.begin_with(&options)?;
    let mut count = 0;
    for parts in runtime.state.take_expired_joins(&tx, limit).await? {
        let types: Vec<_> = parts.iter().map(|part| &*part.document_type).collect();
        let cause = format!("the join timed out with only {}", types.join(" and "));
        let burial = Burial {
            parts: &parts,
            fault: &Fault::of_runtime(Fault::JOIN_EXPIRED, cause),
            attempts: 0,
            detail,
        };
        burial.perform(runtime, &tx).await?;
        count += parts.len() as u64;
    }
    tx.commit().await?;
    runtime.count(crate::Counts {
        dead_lettered: count,
        ..Default::default()
    });
    Ok(count)
}

async fn keep_tidying(runtime: &Runtime) {
    loop {
        while report(runtime, runtime.state.tidy().await) == Some(true) {}
        sleep(TIDY_INTERVAL).await;
    }
}

fn suspension(runtime: &Runtime) -> Option<String> {
    reason_for(runtime.control.borrow().status())
}

fn reason_for(status: Status) -> Option<String> {
    match status {
        Status::Suspended(reason) => Some(clipped(reason)),
        Status::Failed(cause) => Some(clipped(format!("{STOPPED}{cause}"))),
        Status::Running | Status::Standby | Status::Stopped => None,
    }
}

async fn keep_recording(runtime: &Runtime) {
    loop {
        let reason = suspension(runtime);
        let record = runtime.state.record_suspension(reason.as_deref());
        if report(runtime, record.await).is_some() {
            let is_news = |control: &Control| reason_for(control.status()) != reason;
            runtime.until(is_news).await;
        } else {
            sleep(RECORD_RETRY).await;
        }
    }
}
