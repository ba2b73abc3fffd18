use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::sync::OnceCell;

use super::process::{Process, Signal, find_program, random_word};
use crate::{Result, wait_for};

/// Other users of this machine can reach the port, so the superuser needs its password. Roles that
/// a test creates need none.
const ACCESS: &str = "\
host all,replication postgres 127.0.0.1/32 password
host all all 127.0.0.1/32 trust
";

/// A private Postgres server.
///
/// Its programs come from the folder that `HANDFAST_POSTGRES_BIN` names, or else from `PATH` or the
/// newest version in the usual Debian, Red Hat and Homebrew folders.
pub struct Postgres {
    process: Process,
    programs: PathBuf,
    password: String,
}

/// The settings of a [`Postgres`] that has yet to start.
#[derive(Debug, Clone)]
#[must_use]
pub struct PostgresBuilder {
    settings: String,
}

/// Whether a primary's commits wait for its standby.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replication {
    /// They wait, so promoting the standby loses nothing.
    Synchronous,
    /// They do not.
    Asynchronous,
}

/// A cold copy of a server's data. It lives in that server's folder, and goes with it.
#[derive(Debug)]
pub struct Snapshot(PathBuf);

impl PostgresBuilder {
    /// Sets a parameter in `postgresql.conf`. `ALTER SYSTEM` can change it later.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        let value = value.to_string().replace('\\', r"\\").replace('\'', "''");
        self.settings += &format!("{name} = '{value}'\n");
        self
    }

    /// Creates the server and waits until it accepts connections.
    pub async fn start(self) -> Result<Postgres> {
        let server = Postgres::without_data(find_programs()?, random_word())?;
        let process = &server.process;
        process.write("password", &server.password)?;
        let mut initdb = server.command("initdb");
        initdb.args(["-D", "data", "-U", "postgres", "--pwfile=password"]);
        initdb.args(["--no-sync", "--no-locale", "-E", "UTF8", "-A", "password"]);
        process.run(&mut initdb).await?;
        process.write("data/pg_hba.conf", ACCESS)?;
        let defaults = fs::read_to_string(server.data().join("postgresql.conf"))?;
        process.write("data/postgresql.conf", defaults + &self.settings)?;
        server.restart().await?;
        Ok(server)
    }
}

impl Postgres {
    /// Postgres's own defaults, `fsync` included, but with `max_prepared_transactions = 200`.
    pub fn builder() -> PostgresBuilder {
        let settings = String::new();
        PostgresBuilder { settings }
            .set("listen_addresses", "127.0.0.1")
            .set("unix_socket_directories", "")
            // Containers have little room in /dev/shm, and these files go with the folder.
            .set("dynamic_shared_memory_type", "mmap")
            .set("max_prepared_transactions", 200)
    }

    /// Starts a server with the settings of [`Postgres::builder`].
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// One server for the whole process, with `fsync` off, for tests that leave it running and its
    /// settings alone. Each should take a [`fresh_database`](Self::fresh_database).
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<Postgres> = OnceCell::const_new();
        let builder = Self::builder()
            .set("fsync", "off")
            .set("max_connections", 1000)
            .set("max_prepared_transactions", 1000);
        let start = async || {
            let server = builder.start().await?;
            // Tests connect thousands of times, and a SCRAM secret takes milliseconds to check.
            let cheaper_secret = format!(
                "set password_encryption = md5; alter role postgres password '{}'",
                server.password
            );
            server.execute(&cheaper_secret).await?;
            Ok(server)
        };
        SHARED.get_or_try_init(start).await
    }

    /// The superuser's URL for the database `postgres`.
    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    /// The superuser's URL for `database`.
    pub fn url_of(&self, database: &str) -> String {
        let (password, port) = (&self.password, self.port());
        format!("postgres://postgres:{password}@127.0.0.1:{port}/{database}")
    }

    /// The loopback port, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.process.port()
    }

    /// The password of the superuser, `postgres`.
    pub fn password(&self) -> &str {
        &self.password
    }

    /// Everything that the server has logged.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Creates an empty database and returns its URL.
    pub async fn fresh_database(&self) -> Result<String> {
        let name = format!("db_{}", random_word());
        self.execute(&format!("create database {name}")).await?;
        Ok(self.url_of(&name))
    }

    /// Runs `sql` as the superuser in the database `postgres`.
    pub async fn execute(&self, sql: &str) -> Result<()> {
        let mut connection = PgConnection::connect(&self.url()).await?;
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut connection)
            .await?;
        Ok(connection.close().await?)
    }

    /// Ends every process of the server at once. Nothing is flushed, and the next start runs crash
    /// recovery.
    pub async fn crash(&self) -> Result<()> {
        self.process.crash().await
    }

    /// Shuts the server down cleanly.
    pub async fn stop(&self) -> Result<()> {
        self.process.stop(Signal::SIGINT).await
    }

    /// Starts the server again on the same port and data, crashing it first if it is running.
    pub async fn restart(&self) -> Result<()> {
        let mut postgres = self.command("postgres");
        postgres.args(["-D", "data", "-p", &self.port().to_string()]);
        self.process
            .start(&mut postgres, || self.holds("select true"))
            .await
    }

    /// Starts a streaming standby of this server, and waits until it has caught up.
    pub async fn standby(&self, replication: Replication) -> Result<Self> {
        let standby = self.sibling()?;
        let name = format!("standby_{}", standby.port());
        let source = format!("{}?application_name={name}", self.url());
        let mut backup = standby.command("pg_basebackup");
        backup.args(["-D", "data", "-R", "-c", "fast", "--no-sync", "-d", &source]);
        standby.process.run(&mut backup).await?;
        standby.restart().await?;
        let state = match replication {
            Replication::Asynchronous => "async",
            Replication::Synchronous => {
                self.reconfigure("synchronous_standby_names", &name).await?;
                "sync"
            }
        };
        let streaming = format!(
            "select true from pg_stat_replication
             where application_name = '{name}' and state = 'streaming' and sync_state = '{state}'"
        );
        wait_for("the standby to stream", || async {
            self.holds(&streaming).await.then_some(())
        })
        .await?;
        Ok(standby)
    }

    /// Turns this standby into a primary, on a new timeline.
    pub async fn promote(&self) -> Result<()> {
        self.execute("select pg_promote(wait => false)").await?;
        wait_for("the standby's promotion", || async {
            let promoted = self.holds("select not pg_is_in_recovery()").await;
            promoted.then_some(())
        })
        .await
    }

    /// Stops the server, copies its data and starts it again.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let copy = self.process.folder().join(random_word());
        self.stop().await?;
        self.copy(&self.data(), &copy).await?;
        self.restart().await?;
        Ok(Snapshot(copy))
    }

    /// Replaces the server's data with `snapshot`, and starts it again.
    pub async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        self.crash().await?;
        fs::remove_dir_all(self.data())?;
        self.start_from(snapshot).await
    }

    /// Starts a second server from one of this server's snapshots.
    pub async fn start_clone(&self, snapshot: &Snapshot) -> Result<Self> {
        let clone = self.sibling()?;
        clone.start_from(snapshot).await?;
        Ok(clone)
    }

    fn without_data(programs: PathBuf, password: String) -> Result<Self> {
        // Each backend leaves the process group, so SIGKILL would miss them, and would leak the
        // shared memory too. SIGQUIT makes them all exit on the spot.
        let process = Process::with_crash_signal("postgres", Signal::SIGQUIT)?;
        Ok(Self {
            process,
            programs,
            password,
        })
    }

    fn sibling(&self) -> Result<Self> {
        Self::without_data(self.programs.clone(), self.password.clone())
    }

    fn data(&self) -> PathBuf {
        self.process.folder().join("data")
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.process.command(self.programs.join(program));
        command.env("LC_ALL", "C");
        command
    }

    async fn start_from(&self, snapshot: &Snapshot) -> Result<()> {
        self.copy(&snapshot.0, &self.data()).await?;
        self.restart().await
    }

    async fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let mut cp = self.process.command("cp");
        self.process.run(cp.arg("-Rp").arg(from).arg(to)).await
    }

    async fn reconfigure(&self, name: &str, value: &str) -> Result<()> {
        self.execute(&format!("alter system set {name} = '{value}'"))
            .await?;
        self.execute("select pg_reload_conf()").await
    }

    async fn holds(&self, query: &str) -> bool {
        let Ok(mut connection) = PgConnection::connect(&self.url()).await else {
            return false;
        };
        let answer = sqlx::query_scalar(AssertSqlSafe(query))
            .fetch_one(&mut connection)
            .await;
        let _ = connection.close().await;
        answer.unwrap_or(false)
    }
}

impl std::fmt::Debug for Postgres {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Postgres on port {}", self.port())
    }
}

/// The folder that holds `postgres`, `initdb` and the rest.
fn find_programs() -> Result<PathBuf> {
    let mut installed: Vec<(u32, PathBuf)> = Vec::new();
    for (parent, prefix) in [
        ("/usr/lib/postgresql", ""),
        ("/usr", "pgsql-"),
        ("/opt/homebrew/opt", "postgresql@"),
        ("/usr/local/opt", "postgresql@"),
    ] {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        installed.extend(entries.filter_map(|entry| {
            let name = entry.file_name();
            let version = name.to_str()?.strip_prefix(prefix)?.parse().ok()?;
            Some((version, entry.path().join("bin")))
        }));
    }
    installed.sort();
    let newest_first = installed.into_iter().rev().map(|(_, folder)| folder);
    let postgres = find_program(
        "postgres",
        "HANDFAST_POSTGRES_BIN",
        newest_first,
        "the PostgreSQL server (`apt install postgresql`, `brew install postgresql`)",
    )?;
    let mut folder = postgres.canonicalize()?;
    folder.pop();
    Ok(folder)
}
