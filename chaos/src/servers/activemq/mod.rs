use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tokio::sync::OnceCell;

use super::process::{Port, Process, Signal, find_program, random_word};
use crate::{Error, Result, wait_for};

/// Debian's jars, and the one that prints their log.
const DEBIAN_JARS: &str = "/usr/share/activemq/lib";
const DEBIAN_EXTRAS: &str =
    "/usr/share/activemq/lib/optional/activeio-core.jar:/usr/share/java/slf4j-simple.jar";

/// Flags that trade a JVM's top speed for a quick start and little memory.
const QUICK_JVM: &[&str] = &[
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
];

/// Which ActiveMQ.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Product {
    /// ActiveMQ Classic: the jars in the folder `HANDFAST_ACTIVEMQ_LIB`, or else Debian's.
    Classic,
    /// ActiveMQ Artemis: the jars in the folder `HANDFAST_ARTEMIS_LIB`.
    Artemis,
}

impl Product {
    /// The brokers that this test run covers: Classic, and Artemis too under `./dev test --all`.
    pub fn covered() -> &'static [Self] {
        match std::env::var_os("HANDFAST_TEST_ALL") {
            Some(_) => &[Self::Classic, Self::Artemis],
            None => &[Self::Classic],
        }
    }

    /// The Java class path of the broker. Classic's holds Apache's JMS client too.
    pub fn class_path(self) -> Result<String> {
        let (variable, remedy) = match self {
            Self::Classic => ("HANDFAST_ACTIVEMQ_LIB", "`apt install activemq`"),
            Self::Artemis => ("HANDFAST_ARTEMIS_LIB", "run `./dev test --all`"),
        };
        match std::env::var_os(variable) {
            Some(folder) if Path::new(&folder).is_dir() => {
                Ok(format!("{}/*", std::path::absolute(folder)?.display()))
            }
            None if self == Self::Classic && Path::new(DEBIAN_JARS).is_dir() => {
                Ok(format!("{DEBIAN_JARS}/*:{DEBIAN_EXTRAS}"))
            }
            _ => Err(Error::NotInstalled {
                program: format!("ActiveMQ {self:?}"),
                remedy: format!("{remedy}, or set {variable} to a folder that holds its jars"),
            }),
        }
    }

    fn scheme(self) -> &'static str {
        match self {
            Self::Classic => "activemq",
            Self::Artemis => "artemis",
        }
    }
}

/// A private ActiveMQ broker, with every disk flush on. Java comes from the folder that
/// `HANDFAST_JAVA_BIN` names, or else from `PATH`.
///
/// Queues whose names start in these ways make it misbehave:
///
/// | Name | Broker | Effect |
/// |---|---|---|
/// | `forbidden.` | both | Every send is refused as unauthorized. |
/// | `blocking.` | both | Past 100 kB, senders are made to wait. |
/// | `full.` | Artemis | Past 100 kB, sends are refused. |
/// | `fickle.` | Classic | Every second acknowledgement is refused. |
/// | `balky.` | Classic | The first commit of a branch that sends there is refused. |
/// | `lingering.` | Classic | A commit of a branch that sends there takes half a second. One that overlaps it is refused. |
/// | `sluggish.` | Classic | A rollback takes half a second to bring a message back. |
///
/// Classic takes frames of up to 10 MiB, and keeps the user `guest` from its advisory topics.
pub struct ActiveMq {
    product: Product,
    process: Process,
    java: PathBuf,
    flags: Vec<String>,
    /// The ports for TLS and for mutual TLS, or none.
    tls_ports: Vec<Port>,
    password: String,
}

/// The settings of an [`ActiveMq`] that has yet to start.
#[derive(Debug, Clone)]
#[must_use]
pub struct ActiveMqBuilder {
    product: Product,
    jvm: Vec<String>,
    properties: Vec<String>,
    has_tls: bool,
}

impl ActiveMqBuilder {
    /// Also listens for TLS and for mutual TLS, with a self-signed certificate for 127.0.0.1.
    pub fn tls(mut self) -> Self {
        self.has_tls = true;
        self
    }

    /// Sets how long Artemis keeps a branch that has not prepared. Classic has no such limit.
    pub fn transaction_timeout(mut self, timeout: Duration) -> Self {
        self.properties
            .push(format!("-DtransactionTimeout={}", timeout.as_millis()));
        self
    }

    /// Replaces the JVM's flags, which otherwise favour a quick start over speed.
    pub fn jvm_flags(mut self, flags: &[&str]) -> Self {
        self.jvm = flags.iter().map(|&flag| flag.to_owned()).collect();
        self
    }

    /// Creates the broker and waits until it accepts connections.
    pub async fn start(self) -> Result<ActiveMq> {
        let jdk = "a JDK, version 17 or later (`apt install default-jdk-headless`)";
        let mut java = find_program("javac", "HANDFAST_JAVA_BIN", [], jdk)?.canonicalize()?;
        java.pop();
        let mut server = ActiveMq {
            product: self.product,
            process: Process::new(self.product.scheme())?,
            java,
            flags: [self.jvm, self.properties].concat(),
            tls_ports: Vec::new(),
            password: random_word(),
        };
        server.install_launcher().await?;
        if self.has_tls {
            server.make_certificate().await?;
        }
        server.restart().await?;
        Ok(server)
    }
}

impl ActiveMq {
    /// A broker without TLS, with a small heap.
    pub fn builder(product: Product) -> ActiveMqBuilder {
        let (jvm, properties, has_tls) = (Vec::new(), Vec::new(), false);
        ActiveMqBuilder {
            product,
            jvm,
            properties,
            has_tls,
        }
        .jvm_flags(QUICK_JVM)
    }

    /// Starts a broker with the settings of [`ActiveMq::builder`].
    pub async fn start(product: Product) -> Result<Self> {
        Self::builder(product).start().await
    }

    /// One broker for the whole process, for tests that leave it running. Each should use queues
    /// of its own.
    pub async fn shared(product: Product) -> Result<&'static Self> {
        static SHARED: [OnceCell<ActiveMq>; 2] = [const { OnceCell::const_new() }; 2];
        SHARED[product as usize]
            .get_or_try_init(|| Self::start(product))
            .await
    }

    /// The URLs of the [shared](Self::shared) brokers that this run [covers](Product::covered).
    pub async fn shared_urls() -> Result<Vec<String>> {
        let brokers = Product::covered()
            .iter()
            .map(|&product| Self::shared(product));
        let brokers = futures_util::future::try_join_all(brokers).await?;
        Ok(brokers.into_iter().map(Self::url).collect())
    }

    /// Which broker this is.
    pub fn product(&self) -> Product {
        self.product
    }

    /// The URL for the user `admin`.
    pub fn url(&self) -> String {
        self.url_at(self.port())
    }

    /// The URLs of the TLS port and of the mutual TLS port, with no TLS options in them, if the
    /// broker was built with [`tls`](ActiveMqBuilder::tls).
    pub fn tls_urls(&self) -> Vec<String> {
        self.tls_ports
            .iter()
            .map(|port| self.url_at(port.number()))
            .collect()
    }

    /// A PEM file with the broker's certificate and its key. The broker trusts a client that
    /// presents the same.
    pub fn certificate(&self) -> PathBuf {
        self.process.certificate()
    }

    /// The loopback port, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.process.port()
    }

    /// The password of every user.
    pub fn password(&self) -> &str {
        &self.password
    }

    /// Everything that the broker has logged.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Ends the broker with SIGKILL.
    pub async fn crash(&self) -> Result<()> {
        self.process.crash().await
    }

    /// Shuts the broker down cleanly.
    pub async fn stop(&self) -> Result<()> {
        self.process.stop(Signal::SIGTERM).await
    }

    /// Starts the broker again on the same ports and data, crashing it first if it is running.
    /// Classic rebuilds its index from its journal, as Handfast's manual requires.
    pub async fn restart(&self) -> Result<()> {
        self.crash().await?;
        let index = self.process.folder().join("index");
        if index.exists() {
            fs::remove_dir_all(index)?;
        }
        self.restart_on_old_index().await
    }

    /// [`ActiveMq::restart`], but Classic keeps its index, in which it may have miscounted.
    pub async fn restart_on_old_index(&self) -> Result<()> {
        self.crash().await?;
        let ready = self.process.folder().join("ready");
        if ready.exists() {
            fs::remove_file(&ready)?;
        }
        let mut java = self.command("java");
        java.args(&self.flags)
            .arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn");
        java.arg("-cp")
            .arg(format!(".:{}", self.product.class_path()?));
        java.arg(format!("{:?}", self.product))
            .arg(self.port().to_string());
        java.args(self.tls_ports.iter().map(|port| port.number().to_string()));
        java.env("BROKER_NAME", format!("broker-{}", self.port()));
        self.process
            .start(&mut java, || async { ready.exists() })
            .await
    }

    /// Deletes a queue of Artemis, as an operator would.
    pub async fn delete_queue(&self, queue: &str) -> Result<()> {
        self.order(&format!("delete {queue}")).await
    }

    /// Heuristically rolls back every branch that is prepared on Artemis, as an operator would.
    pub async fn roll_back_prepared(&self) -> Result<()> {
        self.order("rollback").await
    }

    async fn order(&self, order: &str) -> Result<()> {
        if self.product != Product::Artemis {
            return Err(self.process.failure("takes no operator's orders"));
        }
        let path = self.process.folder().join("order");
        fs::rename(self.process.write("order.new", order)?, &path)?;
        wait_for("Artemis to obey", || async {
            (!path.exists()).then_some(())
        })
        .await
    }

    fn url_at(&self, port: u16) -> String {
        let (scheme, password) = (self.product.scheme(), &self.password);
        format!("{scheme}://admin:{password}@127.0.0.1:{port}")
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.process.command(self.java.join(program));
        command.env("BROKER_PASSWORD", &self.password);
        command
    }

    /// Compiles the launcher, once for each process.
    async fn install_launcher(&self) -> Result<()> {
        type Classes = Vec<(PathBuf, Vec<u8>)>;
        static COMPILED: [OnceCell<Classes>; 2] = [const { OnceCell::const_new() }; 2];
        let compile = || async {
            let source = match self.product {
                Product::Classic => self
                    .process
                    .write("Classic.java", include_str!("Classic.java")),
                Product::Artemis => self
                    .process
                    .write("Artemis.java", include_str!("Artemis.java")),
            };
            let mut javac = self.command("javac");
            javac.args(QUICK_JVM.iter().map(|flag| format!("-J{flag}")));
            javac.args(["-proc:none", "-cp", &self.product.class_path()?]);
            self.process.run(javac.arg(source?)).await?;
            let mut classes = Classes::new();
            for entry in fs::read_dir(self.process.folder())? {
                let entry = entry?;
                if entry
                    .path()
                    .extension()
                    .is_some_and(|extension| extension == "class")
                {
                    classes.push((entry.file_name().into(), fs::read(entry.path())?));
                }
            }
            Result::<_>::Ok(classes)
        };
        for (name, class) in COMPILED[self.product as usize]
            .get_or_try_init(compile)
            .await?
        {
            self.process.write(name, class)?;
        }
        Ok(())
    }

    async fn make_certificate(&mut self) -> Result<()> {
        self.process.make_certificate().await?;
        // The store is in a private folder, so its password protects nothing.
        let mut export = self.process.command("openssl");
        export.args("pkcs12 -export -in tls.pem -out tls.p12 -passout pass:private".split(' '));
        self.process.run(&mut export).await?;
        for store in ["keyStore", "trustStore"] {
            self.flags.push(format!("-Djavax.net.ssl.{store}=tls.p12"));
            self.flags
                .push(format!("-Djavax.net.ssl.{store}Password=private"));
        }
        self.tls_ports = vec![Port::reserve()?, Port::reserve()?];
        Ok(())
    }
}

impl std::fmt::Debug for ActiveMq {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ActiveMQ {:?} on port {}", self.product, self.port())
    }
}
