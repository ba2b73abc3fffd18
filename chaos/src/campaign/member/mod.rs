//! One of a campaign's processes: a service on the public API, which obeys its standard input and
//! tells its history on its standard output.

mod afflictions;
mod handlers;
mod publisher;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use handfast_coordinator::{Coordinator, Error, ErrorKind};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};

use self::afflictions::Afflictions;
use super::bank::Bank;
use super::wire::{Briefing, Command, Event};
use super::{LEASE, Mode};
use crate::Result;

pub(super) const SERVICE: &str = "bank";
const RETENTION: Duration = Duration::from_secs(1);
/// A sixth of the default. It bounds how long a frozen process holds the locks of unprepared work.
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
struct Member {
    coordinator: Coordinator,
    bank: Bank,
    afflictions: Arc<Afflictions>,
    seed: u64,
    mode: Mode,
}

/// Runs as a member of the campaign that started this process, until standard input ends.
pub async fn serve() -> Result<()> {
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    let Some(briefing) = hear::<Briefing>(&mut input).await? else {
        return Ok(());
    };
    let (sender, mut commands) = tokio::sync::mpsc::unbounded_channel();
    let listen = async {
        while let Some(command) = hear(&mut input).await? {
            // The receiver lives as long as this future.
            let _ = sender.send(command);
        }
        Ok(())
    };
    let work = async {
        let member = Member::start(&briefing).await?;
        let obey = async {
            while let Some(command) = commands.recv().await {
                tokio::spawn(member.clone().obey(command));
            }
        };
        tokio::select! {
            () = obey => Ok(()),
            () = member.afflictions.keep_telling_steps() => Ok(()),
            failure = member.run_triggers(), if briefing.is_worker => failure,
        }
    };
    tokio::select! {
        end = listen => end,
        end = work => end,
    }
}

async fn hear<T: DeserializeOwned>(
    input: &mut Lines<BufReader<Stdin>>,
) -> std::io::Result<Option<T>> {
    let line = input.next_line().await?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}

/// The line is in the pipe when this returns, so it survives SIGKILL.
fn tell(event: Event) {
    if let Ok(line) = serde_json::to_string(&event) {
        // The driver has gone, and this process follows.
        let _ = std::io::stdout().write_all((line + "\n").as_bytes());
    }
}

/// Does what a supervisor would for a service that starts during an outage.
async fn despite_outages<T, F>(mut start: impl FnMut() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    loop {
        match start().await {
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Transient) => {
                tokio::time::sleep(RETRY_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

impl Member {
    async fn start(briefing: &Briefing) -> Result<Self> {
        let (bank, afflictions) = (Bank::open(&briefing.urls)?, Arc::<Afflictions>::default());
        let coordinator = despite_outages(|| {
            let builder = Coordinator::builder(SERVICE, &briefing.urls.log);
            let mut builder = builder.lease(LEASE).retention(RETENTION).timeout(TIMEOUT);
            for mut participant in bank.participants() {
                if let Some(bug) = briefing.bug {
                    participant = bug.wrap(participant);
                }
                builder = builder.register_participant(afflictions.hook().wrap(participant));
            }
            builder.start()
        });
        let coordinator = coordinator.await?;
        if !briefing.is_worker {
            handfast_triggers::register_state_resource(&coordinator);
        }
        Ok(Self {
            coordinator,
            bank,
            afflictions,
            seed: briefing.seed,
            mode: briefing.mode,
        })
    }

    async fn obey(self, command: Command) {
        match command {
            Command::Publish(order) => self.publish(order).await,
            Command::LookUp { order, id } => {
                self.look_up(order, id).await;
                tell(Event::Done { order });
            }
            Command::Disarm => self.afflictions.disarm(),
            Command::Suffer(affliction) => self.afflictions.suffer(affliction, &self.bank).await,
        }
    }

    /// Returns only if a trigger stops by itself, which no fault should make it do.
    async fn run_triggers(&self) -> Result<()> {
        loop {
            let triggers = self.start_triggers().await?;
            let stops = triggers.iter().map(|trigger| Box::pin(trigger.wait()));
            tokio::select! {
                (stop, ..) = select_all(stops) => return Ok(stop.map(drop)?),
                () = self.afflictions.triggers_cancelled() => {}
            }
            let stops = join_all(
                triggers
                    .iter()
                    .map(|trigger| trigger.shutdown(Duration::ZERO)),
            );
            stops
                .await
                .into_iter()
                .try_for_each(|stop| stop.map(drop))?;
        }
    }
}
