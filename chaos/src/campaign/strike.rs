//! Carrying out the faults on servers and on links.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::cluster::{Cluster, Role};
use super::observer::Observer;
use super::schedule::{Fault, LinkFault};
use crate::{Proxy, Result};

/// How long a rule waits for its request. If none comes, the fault does not count as fired.
const RULE_PATIENCE: Duration = Duration::from_secs(4);
/// How long a new standby streams under load before its primary is crashed.
const STANDBY_SERVICE: Duration = Duration::from_secs(1);

/// Returns when the fault has healed, with the moment at which it fired if it did.
pub(super) async fn strike(
    fault: &Fault,
    cluster: &Cluster,
    observer: &Observer,
) -> Result<Option<Instant>> {
    let mut fired_at = None;
    let fired = || fired_at = Some(Instant::now());
    match *fault {
        Fault::Crash(role, downtime) => cluster.nodes[&role].crash(downtime, fired).await?,
        Fault::FailOver(role) => {
            // The log rightly waits for an operator after a failover that it cannot tell from a
            // restore: one that comes before it has seen the standby, or a restart right after.
            let recorded = async |has_standby| match role {
                Role::Log => observer.lineage_recorded(has_standby).await,
                _ => Ok(()),
            };
            let is_noticed = async {
                recorded(true).await?;
                sleep(STANDBY_SERVICE).await;
                Ok(())
            };
            cluster.nodes[&role]
                .fail_over(is_noticed, recorded(false), fired)
                .await?
        }
        Fault::Link(member, role, fault, duration) => {
            fired_at = break_link(&cluster.nodes[&role].links[member], fault, duration).await
        }
        Fault::Signal(..) | Fault::Inside(..) => {}
    }
    Ok(fired_at)
}

async fn break_link(link: &Proxy, fault: LinkFault, duration: Duration) -> Option<Instant> {
    let now = Instant::now();
    match fault {
        LinkFault::Reset => {
            link.reset();
            return Some(now);
        }
        LinkFault::LoseReply(request) => {
            let rule = link.lose_reply(request);
            return moment_of(rule.fired()).await;
        }
        LinkFault::Late(request) => {
            let held = link.hold(request);
            let fired_at = moment_of(held.fired()).await?;
            // The sender gives up, and has moved on by the time that the request arrives.
            link.reset();
            sleep(duration).await;
            return Some(fired_at);
        }
        LinkFault::BlackHole => link.black_hole(),
        LinkFault::Delay(delay) => link.delay(delay),
    }
    sleep(duration).await;
    link.heal();
    Some(now)
}

async fn moment_of(firing: impl Future<Output = ()>) -> Option<Instant> {
    tokio::time::timeout(RULE_PATIENCE, firing).await.ok()?;
    Some(Instant::now())
}
