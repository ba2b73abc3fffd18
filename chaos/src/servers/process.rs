//! What every private server needs: a port, a folder, a user, a log and a sure end.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub use nix::sys::signal::Signal;
use nix::sys::signal::killpg;
use nix::unistd::{Pid, Uid, User};
use parking_lot::Mutex;

use crate::{Error, Result, wait_for};

/// Below the range that outgoing connections draw from, so that none of them can take the port of
/// a server while it is down.
const PORTS: Range<u16> = 12_000..32_000;
const QUOTED_LOG_LINES: usize = 30;
/// How long a dropped server has to obey its crash signal before SIGKILL follows.
const DROP_GRACE: Duration = Duration::from_secs(10);

/// Remembers the last process group that it was told. Its input ends when the owner does, however
/// that happens; it then ends the group and removes the folder.
const WATCHDOG: &str = r#"
trap '' HUP INT TERM
while read -r line; do group=$line; done
if [ -n "$group" ]; then
    kill -s "$2" -- "-$group"
    kill -s CONT -- "-$group"
    for _ in 1 2 3 4 5 6 7 8 9 10; do kill -s 0 -- "-$group" && sleep 0.2; done
    kill -s KILL -- "-$group"
fi
rm -rf "$1" || { sleep 2; rm -rf "$1"; }
"#;

/// A loopback TCP port that no other `Port`, in any process, has while this one lives.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the lock: it leaves the TCP port to the server.
    _lock: UdpSocket,
}

impl Port {
    /// Picks a free port.
    pub fn reserve() -> Result<Self> {
        let mut attempts = 0;
        loop {
            match Self::try_reserve(rand::random_range(PORTS)) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && attempts < 1000 => {
                    attempts += 1;
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    fn try_reserve(number: u16) -> io::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let lock = UdpSocket::bind(address)?;
        let probe = tokio::net::TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(address)?;
        Ok(Self {
            number,
            _lock: lock,
        })
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }
}

/// The home of one server, which runs one program at a time: first those that set it up, then the
/// server itself, as often as it is restarted.
#[derive(Debug)]
pub struct Process {
    name: String,
    folder: PathBuf,
    port: Port,
    user: Option<User>,
    crash_signal: Signal,
    running: Mutex<Option<Child>>,
    watchdog: Child,
}

impl Process {
    /// Makes a home for a server that is crashed with SIGKILL. `name` appears in errors.
    pub fn new(name: &str) -> Result<Self> {
        Self::with_crash_signal(name, Signal::SIGKILL)
    }

    /// Makes a home for a server that another signal crashes more thoroughly.
    pub fn with_crash_signal(name: &str, crash_signal: Signal) -> Result<Self> {
        let user = unprivileged_user()?;
        let port = Port::reserve()?;
        let folder = tempfile::Builder::new()
            .prefix(&format!("handfast-{name}-"))
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG, "handfast-watchdog"])
            .arg(folder.path())
            .arg(crash_signal.as_str().trim_start_matches("SIG"))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let process = Self {
            name: name.to_owned(),
            folder: folder.keep(),
            port,
            user,
            crash_signal,
            running: Mutex::new(None),
            watchdog,
        };
        process.hand_over(&process.folder)?;
        Ok(process)
    }

    /// The server's private folder, which its user owns.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The loopback port reserved for the server. It stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// Writes a file that the server's user owns, and returns its full path.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.folder.join(name);
        fs::write(&path, contents)?;
        self.hand_over(&path)?;
        Ok(path)
    }

    /// A command that runs in the server's folder, as its user: `nobody` if this process is root.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env("HOME", &self.folder);
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    /// Runs a set-up program to its end. Whatever was running is crashed first.
    pub async fn run(&self, command: &mut Command) -> Result<()> {
        self.spawn(command).await?;
        match self.exit().await? {
            Some(status) if status.success() => Ok(()),
            _ => Err(self.failure(format!("failed in {}", command.get_program().display()))),
        }
    }

    /// Starts the server and polls `ready` until it holds. Whatever was running is crashed first.
    pub async fn start<F>(&self, command: &mut Command, ready: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = bool>,
    {
        self.spawn(command).await?;
        let outcome = wait_for(&self.name, || async {
            match self.reap() {
                Life::Running => ready().await.then_some(Ok(())),
                Life::Ended(_) => Some(Err(self.failure("ended while starting"))),
            }
        });
        outcome
            .await
            .map_err(|_| self.failure("did not become ready"))?
    }

    /// Whether something listens on the server's port: the simplest test of readiness.
    pub async fn is_listening(&self) -> bool {
        tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, self.port()))
            .await
            .is_ok()
    }

    /// Ends the server with no chance to save anything, and waits until it is gone.
    pub async fn crash(&self) -> Result<()> {
        self.stop(self.crash_signal).await
    }

    /// Sends `signal` and waits until the server is gone. Does nothing if it is not running.
    pub async fn stop(&self, signal: Signal) -> Result<()> {
        self.signal(signal);
        self.signal(Signal::SIGCONT);
        self.exit().await.map(drop)
    }

    /// Signals the server's process group, if it is running.
    pub fn signal(&self, signal: Signal) {
        if let Some(child) = &*self.running.lock() {
            // This fails only when the group has already ended.
            let _ = killpg(Pid::from_raw(child.id().cast_signed()), signal);
        }
    }

    /// Everything that the server and its set-up programs have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    /// An error that quotes the end of the log.
    pub fn failure(&self, problem: impl Into<String>) -> Error {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        Error::Server {
            name: self.name.clone(),
            problem: problem.into(),
            log: lines[lines.len().saturating_sub(QUOTED_LOG_LINES)..].join("\n"),
        }
    }

    fn log_path(&self) -> PathBuf {
        self.folder.join("output.log")
    }

    fn hand_over(&self, path: &Path) -> io::Result<()> {
        let Some(user) = &self.user else {
            return Ok(());
        };
        std::os::unix::fs::chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
    }

    async fn spawn(&self, command: &mut Command) -> Result<()> {
        self.crash().await?;
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.log_path())?;
        let child = command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .map_err(|error| {
                let program = command.get_program().display();
                self.failure(format!("could not run {program}: {error}"))
            })?;
        let mut running = self.running.lock();
        Ok(self.tell_watchdog(&running.insert(child).id().to_string())?)
    }

    fn tell_watchdog(&self, group: &str) -> io::Result<()> {
        match self.watchdog.stdin.as_ref() {
            Some(mut pipe) => pipe.write_all(format!("{group}\n").as_bytes()),
            None => Ok(()),
        }
    }

    fn reap(&self) -> Life {
        let mut running = self.running.lock();
        let status = match running.as_mut().map(Child::try_wait) {
            None => return Life::Ended(None),
            Some(Ok(None)) => return Life::Running,
            Some(ended) => ended.ok().flatten(),
        };
        *running = None;
        // The id is free for reuse now, so the watchdog must forget it.
        let _ = self.tell_watchdog("");
        Life::Ended(status)
    }

    async fn exit(&self) -> Result<Option<ExitStatus>> {
        let ended = wait_for(&self.name, || async {
            match self.reap() {
                Life::Running => None,
                Life::Ended(status) => Some(status),
            }
        });
        ended.await.map_err(|_| self.failure("did not end"))
    }
}

enum Life {
    Running,
    Ended(Option<ExitStatus>),
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(self.crash_signal);
        self.signal(Signal::SIGCONT);
        let deadline = Instant::now() + DROP_GRACE;
        while matches!(self.reap(), Life::Running) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        // Waiting closes the watchdog's input, which sets it to work.
        let _ = self.watchdog.wait();
    }
}

/// Databases refuse to run as root, and nothing else should.
fn unprivileged_user() -> io::Result<Option<User>> {
    if !Uid::effective().is_root() {
        return Ok(None);
    }
    match User::from_name("nobody")? {
        None => Err(io::Error::other(
            "servers do not run as root, and there is no user `nobody`",
        )),
        user => Ok(user),
    }
}

/// Finds `program` in the folder that the environment variable `variable` names or, when that is
/// not set, on `PATH` and then in `usual_folders`. `package` says what to install otherwise.
pub fn find_program(
    program: &str,
    variable: &str,
    usual_folders: impl IntoIterator<Item = PathBuf>,
    package: &str,
) -> Result<PathBuf> {
    let (folders, remedy) = match std::env::var_os(variable) {
        Some(folder) => (
            vec![PathBuf::from(&folder)],
            format!("it is not in {}, which {variable} names", folder.display()),
        ),
        None => (
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
                .chain(usual_folders)
                .collect(),
            format!("install {package}, or set {variable} to the folder that holds it"),
        ),
    };
    let found = folders
        .iter()
        .map(|folder| folder.join(program))
        .find(|path| path.is_file());
    let found = found.ok_or_else(|| Error::NotInstalled {
        program: program.to_owned(),
        remedy,
    })?;
    Ok(std::path::absolute(found)?)
}

/// A random word, for a password or a name.
pub fn random_word() -> String {
    format!("{:016x}", rand::random::<u64>())
}
