use std::path::PathBuf;
use std::process::Command;

use sqlx::{AssertSqlSafe, Connection, MySqlConnection};
use tokio::sync::OnceCell;

use super::process::{Process, find_program, random_word};
use crate::Result;

/// Which of the two servers that speak MySQL's protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    /// MariaDB, from the folder that `HANDFAST_MARIADB_BIN` names, or else `PATH` or `/usr/sbin`.
    MariaDb,
    /// MySQL, from the folder that `HANDFAST_MYSQL_BIN` names, or else `PATH` or `/usr/sbin`.
    MySql,
}

impl Flavor {
    /// MySQL when `HANDFAST_TEST_ALL` is set, as in the second pass of `./dev test --all`.
    /// Otherwise MariaDB.
    pub fn under_test() -> Self {
        match std::env::var_os("HANDFAST_TEST_ALL") {
            Some(_) => Self::MySql,
            None => Self::MariaDb,
        }
    }

    fn find(self, program: &str) -> Result<PathBuf> {
        let (variable, package) = match self {
            Self::MariaDb => ("HANDFAST_MARIADB_BIN", "mariadb-server"),
            Self::MySql => ("HANDFAST_MYSQL_BIN", "MySQL 8 or later"),
        };
        find_program(program, variable, ["/usr/sbin".into()], package)
    }
}

/// A private MariaDB or MySQL server, with its own defaults for durability.
pub struct MySql {
    flavor: Flavor,
    process: Process,
    password: String,
}

impl MySql {
    /// Creates a server and waits until it accepts connections.
    pub async fn start(flavor: Flavor) -> Result<Self> {
        let server = Self {
            flavor,
            process: Process::new(&format!("{flavor:?}").to_lowercase())?,
            password: random_word(),
        };
        let mut install = match flavor {
            Flavor::MariaDb => server.command("mariadb-install-db", &["--skip-test-db"])?,
            Flavor::MySql => server.command("mysqld", &["--initialize-insecure"])?,
        };
        server.process.run(&mut install).await?;
        // This runs before the first connection is accepted, so root never lacks a password.
        let accounts = format!(
            "drop user if exists root@localhost;\n\
             create user if not exists root@'127.0.0.1';\n\
             alter user root@'127.0.0.1' identified by '{}';\n\
             grant all on *.* to root@'127.0.0.1' with grant option;\n",
            server.password
        );
        server.process.write("accounts.sql", accounts)?;
        server.restart().await?;
        server.process.write("accounts.sql", "")?;
        Ok(server)
    }

    /// One server of the [flavor under test](Flavor::under_test) for the whole process, for tests
    /// that leave it running. Each should take a [`fresh_database`](Self::fresh_database).
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<MySql> = OnceCell::const_new();
        let start = || Self::start(Flavor::under_test());
        SHARED.get_or_try_init(start).await
    }

    /// Which server this is.
    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    /// The loopback port, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.process.port()
    }

    /// Root's URL for `database`. TLS is off, so that a [`Proxy`](crate::Proxy) can read the link.
    pub fn url_of(&self, database: &str) -> String {
        format!("{}/{database}?ssl-mode=disabled", self.origin())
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

    /// Runs `sql` as root.
    pub async fn execute(&self, sql: &str) -> Result<()> {
        // MySQL takes a password without TLS only once it has seen it over TLS, which this uses.
        let mut connection = MySqlConnection::connect(&self.origin()).await?;
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut connection)
            .await?;
        Ok(connection.close().await?)
    }

    /// Ends the server with SIGKILL.
    pub async fn crash(&self) -> Result<()> {
        self.process.crash().await
    }

    /// Starts the server again on the same port and data, crashing it first if it is running.
    pub async fn restart(&self) -> Result<()> {
        let mut server = match self.flavor {
            Flavor::MariaDb => self.command("mariadbd", &["--character-set-server=utf8mb4"])?,
            Flavor::MySql => self.command("mysqld", &["--mysqlx=OFF"])?,
        };
        let folder = self.process.folder().display();
        server
            .args(["--bind-address=127.0.0.1", "--skip-name-resolve"])
            .args(["--max-connections=1000", "--socket=socket"])
            .arg(format!("--port={}", self.port()))
            .arg(format!("--init-file={folder}/accounts.sql"));
        let ready = || async { self.execute("do 0").await.is_ok() };
        self.process.start(&mut server, ready).await
    }

    fn origin(&self) -> String {
        format!("mysql://root:{}@127.0.0.1:{}", self.password, self.port())
    }

    fn command(&self, program: &str, arguments: &[&str]) -> Result<Command> {
        let folder = self.process.folder();
        let mut command = self.process.command(self.flavor.find(program)?);
        command
            // A starting server deletes the temporary tables that it finds, anyone's included.
            .env("TMPDIR", folder)
            .arg("--no-defaults")
            .arg(format!("--datadir={}/data", folder.display()))
            .args(arguments);
        Ok(command)
    }
}

impl std::fmt::Debug for MySql {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} on port {}", self.flavor, self.port())
    }
}
