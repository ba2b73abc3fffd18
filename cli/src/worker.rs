//! `handfast worker`, which the help does not list: a plain relay on the public API, for the demo
//! and the tests to kill.
//!
//! It prints `ready`; `paused` at the chosen step; and for each message `committed`, `rolled back`
//! or `unknown`, with the body. It ends when its standard input does, so it outlives no parent.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use handfast_chaos::steps::{Call, Hook, Moment, Step};
use handfast_coordinator::{BoxError, Coordinator, Error, ErrorKind, Transaction};
use handfast_participants::{Broker, Consumer, Delivery, Destination, Message, Source};
use parking_lot::Mutex;
use sqlx::AssertSqlSafe;

use crate::address::Address;
use crate::exit::{Code, Failure};
use crate::resources::{Database, Resources};
use crate::terminal::{remark, say};

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    from: Address<Source>,
    to: Address<Destination>,
    #[arg(long, requires = "sql")]
    db: Option<String>,
    #[arg(long, requires = "db")]
    sql: Option<String>,
    #[arg(long)]
    until_empty: bool,
    /// Print each step of each transaction
    #[arg(long)]
    trace: bool,
    /// Block at this step, such as after-prepare:mq, until a line comes on standard input
    #[arg(long)]
    pause_at: Option<Step>,
    /// Pass that step this many times first
    #[arg(long, default_value_t = 0)]
    skip: usize,
}

pub async fn run(args: Args, resources: &Resources) -> Result<(), Failure> {
    let source = resources.broker(&args.from.resource)?;
    let job = Job {
        source,
        target: resources.broker(&args.to.resource)?,
        to: &args.to.place,
        database: args
            .db
            .as_deref()
            .map(|name| resources.database(name))
            .transpose()?,
        sql: args.sql.as_deref().unwrap_or_default(),
    };
    let stepper = Arc::new(Stepper::new(&args));
    let hook = Hook::new(move |step| stepper.clone().pass(step));
    let relay = async |coordinator: &Coordinator| {
        let mut consumer = source.consume(args.from.place.clone()).await?;
        say("ready");
        loop {
            match job.take_turn(coordinator, &mut consumer).await {
                Ok(Turn::Drained) if args.until_empty => return Ok(()),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Setup => return Err(error.into()),
                Err(error) => {
                    remark(error);
                    tokio::time::sleep(POLL).await;
                }
            }
        }
    };
    resources
        .coordinate_through(|participant| hook.wrap(participant), relay)
        .await
}

struct Job<'a> {
    source: &'a Broker,
    target: &'a Broker,
    to: &'a Destination,
    database: Option<&'a Database>,
    sql: &'a str,
}

enum Turn {
    Busy,
    Drained,
}

impl Job<'_> {
    async fn take_turn(
        &self,
        coordinator: &Coordinator,
        consumer: &mut Consumer,
    ) -> Result<Turn, Error> {
        let Some(delivery) = consumer.receive_batch(1, POLL).await?.pop() else {
            return Ok(if consumer.is_drained().await? {
                Turn::Drained
            } else {
                Turn::Busy
            });
        };
        let body = delivery.body.as_text().unwrap_or_default();
        let transaction = coordinator.begin()?;
        let outcome = match self.work(&transaction, &delivery, body).await {
            Ok(()) => transaction.commit().await,
            Err(cause) => Err(transaction.rollback_because(cause).await),
        };
        match outcome {
            Ok(()) => say(format_args!("committed {body}")),
            Err(Error::Unknown { .. }) => say(format_args!("unknown {body}")),
            Err(_) => say(format_args!("rolled back {body}")),
        }
        outcome.map(|()| Turn::Busy)
    }

    async fn work(
        &self,
        transaction: &Transaction,
        delivery: &Delivery,
        body: &str,
    ) -> Result<(), BoxError> {
        let sql = AssertSqlSafe(self.sql);
        match self.database {
            Some(Database::Postgres(database)) => {
                let mut connection = transaction.enlist(database).await?;
                sqlx::query(sql)
                    .bind(body)
                    .execute(&mut *connection)
                    .await?;
            }
            Some(Database::MySql(database)) => {
                let mut connection = transaction.enlist(database).await?;
                sqlx::query(sql)
                    .bind(body)
                    .execute(&mut *connection)
                    .await?;
            }
            None => {}
        }
        let target = transaction.enlist(self.target).await?;
        target.send(self.to.clone(), Message::text(body)).await?;
        let source = transaction.enlist(self.source).await?;
        Ok(source.acknowledge(delivery).await?)
    }
}

struct Stepper {
    trace: bool,
    pause_at: Option<Step>,
    /// How often the step is yet to be passed, or `None` once the pause is over.
    skips: Mutex<Option<usize>>,
    calls_under_way: tokio::sync::watch::Sender<usize>,
    go_on: Mutex<mpsc::Receiver<()>>,
}

impl Stepper {
    fn new(args: &Args) -> Self {
        let (lines, go_on) = mpsc::channel();
        std::thread::spawn(move || {
            for _ in std::io::stdin().lines().map_while(Result::ok) {
                let _ = lines.send(());
            }
            std::process::exit(Code::Interrupted as i32);
        });
        Self {
            trace: args.trace,
            pause_at: args.pause_at.clone(),
            skips: Mutex::new(Some(args.skip)),
            calls_under_way: Default::default(),
            go_on: Mutex::new(go_on),
        }
    }

    async fn pass(self: Arc<Self>, step: Step) {
        if matches!(
            step.call,
            Call::Scan | Call::CommitByXid | Call::RollbackByXid
        ) {
            return;
        }
        if self.trace {
            say(format_args!("step {step}"));
        }
        if step.moment == Moment::After {
            self.calls_under_way.send_modify(|calls| *calls -= 1);
        }
        if self.pause_at.as_ref() == Some(&step) && self.is_due() {
            // Calls that run beside this one finish first, so that a step means one state.
            tokio::task::yield_now().await;
            let _ = self
                .calls_under_way
                .subscribe()
                .wait_for(|&calls| calls == 0)
                .await;
            say("paused");
            // Blocking, unlike awaiting, keeps the coordinator's timeouts from ending the pause.
            let _ = tokio::task::block_in_place(|| self.go_on.lock().recv());
        }
        if step.moment == Moment::Before {
            self.calls_under_way.send_modify(|calls| *calls += 1);
        }
    }

    fn is_due(&self) -> bool {
        let mut skips = self.skips.lock();
        let is_due = *skips == Some(0);
        *skips = skips.and_then(|skips| skips.checked_sub(1));
        is_due
    }
}
