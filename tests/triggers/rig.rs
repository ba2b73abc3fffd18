//! A service with a table and a broker. It is also the state of the tests' handlers.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use handfast::sqlx::{self, AssertSqlSafe};
use handfast::{
    Broker, Builder, Coordinator, Counts, DeadLetter, Fault, Handler, Input, Message, Postgres,
    Received, RunningTrigger, Status, Transaction, Trigger,
};
use handfast_chaos::servers::{ActiveMq, Nats, Postgres as Server, RabbitMq};
use handfast_chaos::{PATIENCE, eventually};
use serde::{Deserialize, Serialize};

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    /// The service, its trigger, and the start of its queues' names.
    pub name: String,
    pub log: String,
    pub db: String,
    pub mq: String,
}

#[derive(Clone)]
pub struct Rig {
    pub site: Site,
    pub coordinator: Coordinator,
    pub db: Postgres,
    pub mq: Broker,
    notes: Arc<Mutex<Vec<String>>>,
}

pub async fn database() -> String {
    let server = Server::shared().await.unwrap();
    server.fresh_database().await.unwrap()
}

/// Runs `test` on all the brokers at once. The table is in the log's database.
pub async fn on_every_broker(test: impl AsyncFn(Rig)) {
    let (rabbitmq, nats) = tokio::try_join!(RabbitMq::shared(), Nats::shared()).unwrap();
    on_xa_brokers_and(vec![rabbitmq.url(), nats.url()], test).await;
}

/// For what rests on a broker's branch, its groups, or a count that it keeps exactly.
pub async fn on_xa_brokers(test: impl AsyncFn(Rig)) {
    on_xa_brokers_and(Vec::new(), test).await;
}

async fn on_xa_brokers_and(mut brokers: Vec<String>, test: impl AsyncFn(Rig)) {
    LazyLock::force(&LOG);
    brokers.extend(ActiveMq::shared_urls().await.unwrap());
    brokers.push(database().await);
    let run = async |mq: String| {
        let rig = Site::new(mq).await.start().await;
        let finished = tokio::time::timeout(2 * PATIENCE, test(rig.clone())).await;
        finished.unwrap_or_else(|_| panic!("{} hangs: {:?}", rig.site.name, rig.warnings()));
        rig.stop().await;
    };
    join_all(brokers.into_iter().map(run)).await;
}

impl Site {
    pub async fn new(mq: String) -> Self {
        let (scheme, _) = mq.split_once(':').unwrap();
        let name = format!("{scheme}-{:x}", rand::random::<u32>());
        let db = database().await;
        let pool = sqlx::PgPool::connect(&db).await.unwrap();
        let table = sqlx::raw_sql("create table t (position serial, n int)");
        table.execute(&pool).await.unwrap();
        let log = db.clone();
        Self { name, log, db, mq }
    }

    /// Starts a replica.
    pub async fn start(&self) -> Rig {
        self.start_with(|builder, mq| builder.register(mq)).await
    }

    pub async fn start_with(&self, register: impl FnOnce(Builder, &Broker) -> Builder) -> Rig {
        let db = Postgres::open("db", &self.db).unwrap();
        let mq = if self.mq == self.db {
            Broker::from(&db)
        } else {
            Broker::open("mq", &self.mq).unwrap()
        };
        let builder = Coordinator::builder(&self.name, &self.log).register(&db);
        Rig {
            coordinator: register(builder, &mq).start().await.unwrap(),
            site: self.clone(),
            db,
            mq,
            notes: Arc::default(),
        }
    }
}

pub fn number(n: i32) -> Message {
    Message::text(n.to_string())
}

pub fn numbers(range: impl IntoIterator<Item = i32>) -> Vec<Message> {
    range.into_iter().map(number).collect()
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// The plainest handler.
pub async fn store(tx: &Transaction, rig: Rig, n: Received<i32>) -> Result<(), Fault> {
    rig.store(tx, *n).await
}

impl Rig {
    pub fn queue(&self, name: &str) -> String {
        format!("{}.{name}", self.site.name)
    }

    /// RabbitMQ and NATS cannot, and they count a message that was only prefetched as delivered.
    pub fn can_prepare(&self) -> bool {
        !self.site.mq.starts_with("amqp") && !self.site.mq.starts_with("nats")
    }

    /// How a redelivery count prints on this broker.
    pub fn shown(&self, redeliveries: usize) -> String {
        match self.site.mq.starts_with("amqp") {
            true => "-1".into(),
            false => redeliveries.to_string(),
        }
    }

    /// A trigger on the queue `in`, which retries quickly.
    pub fn trigger(&self) -> Trigger<Self> {
        Trigger::new(&self.site.name)
            .from(&self.mq, self.queue("in"))
            .backoff(MILLISECOND, 10 * MILLISECOND)
            .state(self.clone())
    }

    pub async fn start<M: Input, Shape: 'static>(
        &self,
        trigger: Trigger<Self>,
        handler: impl Handler<Self, M, (), Shape>,
    ) -> RunningTrigger {
        trigger.start(&self.coordinator, handler).await.unwrap()
    }

    /// Runs a trigger until its queue is empty.
    pub async fn drain<M: Input, Shape: 'static>(
        &self,
        trigger: Trigger<Self>,
        handler: impl Handler<Self, M, (), Shape>,
    ) -> Counts {
        let running = self.start(trigger.until_empty(), handler).await;
        running.wait().await.unwrap()
    }

    pub async fn drain_conditions(&self, trigger: Trigger<Self>) -> Counts {
        let running = trigger.until_empty().start_conditions(&self.coordinator);
        running.await.unwrap().wait().await.unwrap()
    }

    pub async fn send(&self, messages: impl IntoIterator<Item = Message>) {
        self.send_to(&self.queue("in"), messages).await;
    }

    pub async fn send_to(&self, queue: &str, messages: impl IntoIterator<Item = Message>) {
        let tx = self.coordinator.begin().unwrap();
        for message in messages {
            let session = tx.enlist(&self.mq).await.unwrap();
            session.send(queue, message).await.unwrap();
        }
        tx.commit().await.unwrap();
        self.await_outbox().await;
    }

    /// Writes a row, and sends a message to the queue `out`.
    pub async fn store(&self, tx: &Transaction, n: i32) -> Result<(), Fault> {
        self.execute(tx, &format!("insert into t (n) values ({n})"))
            .await?;
        let session = tx.enlist(&self.mq).await?;
        Ok(session.send(self.queue("out"), number(n)).await?)
    }

    pub async fn execute(&self, tx: &Transaction, sql: &str) -> Result<(), Fault> {
        let mut connection = tx.enlist(&self.db).await?;
        sqlx::query(AssertSqlSafe(sql))
            .execute(&mut *connection)
            .await?;
        Ok(())
    }

    /// The committed rows, in order of insertion.
    pub async fn rows(&self) -> Vec<i32> {
        let rows = sqlx::query_scalar("select n from t order by position");
        rows.fetch_all(self.db.pool()).await.unwrap()
    }

    pub async fn await_rows(&self, count: usize) {
        eventually("rows", async || self.rows().await.len() >= count).await;
    }

    pub async fn count(&self, from: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("select count(*) from {from}")));
        count.fetch_one(self.db.pool()).await.unwrap()
    }

    async fn await_outbox(&self) {
        eventually("the outbox", async || self.mq.flush().await.is_ok()).await;
    }

    /// The numbers that wait in a queue.
    pub async fn waiting(&self, queue: &str) -> Vec<i32> {
        self.await_outbox().await;
        let messages = self.mq.browse(&self.queue(queue), 10_000).await.unwrap();
        messages.iter().map(|it| it.parse_json().unwrap()).collect()
    }

    /// Checks that these numbers took effect, once each, as rows and as messages.
    pub async fn assert_stored(&self, expected: impl IntoIterator<Item = i32>) {
        let (expected, name) = (sorted(expected.into_iter().collect()), &self.site.name);
        assert_eq!(sorted(self.rows().await), expected, "rows on {name}");
        let has_all = async || self.waiting("out").await.len() >= expected.len();
        eventually("the sends to show", has_all).await;
        assert_eq!(
            sorted(self.waiting("out").await),
            expected,
            "sends on {name}"
        );
    }

    pub async fn dead_letters(&self) -> Vec<DeadLetter> {
        self.await_outbox().await;
        let messages = self
            .mq
            .browse(&self.queue("in.dead"), 10_000)
            .await
            .unwrap();
        messages.into_iter().map(DeadLetter::read).collect()
    }

    /// Each dead letter as its body and its fault's type.
    pub async fn dead(&self) -> Vec<String> {
        let describe = |letter: DeadLetter| {
            let body = letter.message.body.as_text().unwrap();
            format!("{body} {}", letter.fault_type.unwrap())
        };
        self.dead_letters()
            .await
            .into_iter()
            .map(describe)
            .collect()
    }

    /// Remembers something whatever becomes of the transaction. Returns how often it has been noted.
    pub fn note(&self, note: impl ToString) -> usize {
        let (mut notes, note) = (self.notes.lock().unwrap(), note.to_string());
        notes.push(note.clone());
        notes.iter().filter(|known| **known == note).count()
    }

    pub fn notes(&self) -> Vec<String> {
        self.notes.lock().unwrap().clone()
    }

    pub async fn await_note(&self, note: &str) {
        eventually(note, async || self.notes().iter().any(|it| it == note)).await;
    }

    /// The warnings that name this rig's trigger.
    pub fn warnings(&self) -> String {
        let log = String::from_utf8(LOG.0.lock().unwrap().clone()).unwrap();
        let own = log.lines().filter(|line| line.contains(&self.site.name));
        own.collect::<Vec<_>>().join("\n")
    }

    pub async fn stop(&self) {
        self.coordinator.shutdown(Duration::from_secs(5)).await;
        self.mq.close().await;
    }
}

pub async fn await_suspension(running: &RunningTrigger, reason: &str) {
    let is_suspended = |status| matches!(status, Status::Suspended(why) if why.contains(reason));
    eventually(reason, async || is_suspended(running.status())).await;
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

static LOG: LazyLock<Log> = LazyLock::new(|| {
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_env_filter("warn,sqlx=error")
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .init();
    log
});

impl std::io::Write for Log {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        eprint!("{}", String::from_utf8_lossy(line));
        self.0.lock().unwrap().write(line)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
