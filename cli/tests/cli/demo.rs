use std::os::unix::fs::PermissionsExt;

use handfast_chaos::servers::process::Signal;
use handfast_chaos::{Worker, eventually};
use tempfile::TempDir;
use tokio::process::Command;

use crate::project::PROGRAM;

/// The demo, with a temporary folder of its own to leave things in.
struct Demo {
    process: Worker,
    folder: TempDir,
}

impl Demo {
    fn start() -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        let mut demo = Command::new(PROGRAM);
        demo.arg("demo")
            .current_dir(&folder)
            .env("TMPDIR", folder.path());
        Self {
            process: Worker::spawn(&mut demo).unwrap(),
            folder,
        }
    }

    fn is_tidy(&self) -> bool {
        self.folder.path().read_dir().unwrap().next().is_none()
    }

    /// Waits until the servers are in use, and returns their ports.
    async fn ports(&self) -> Vec<u16> {
        self.process.says("Queued").await.unwrap();
        let homes = self.folder.path().read_dir().unwrap();
        let ports: Vec<_> = homes
            .filter_map(|home| {
                std::fs::read_to_string(home.unwrap().path().join("data/postmaster.pid")).ok()
            })
            .map(|lock| lock.lines().nth(3).unwrap().parse().unwrap())
            .collect();
        assert_eq!(ports.len(), 2);
        ports
    }
}

fn none_listens(ports: &[u16]) -> bool {
    ports
        .iter()
        .all(|&port| std::net::TcpStream::connect(("127.0.0.1", port)).is_err())
}

#[tokio::test]
async fn it_shows_both_recoveries_and_counts_every_order() {
    let mut demo = Demo::start();
    // The wait starts afresh at each of these.
    for milestone in ["Queued", "4 workers", "  1", "  2", "Counted"] {
        demo.process.says(milestone).await.unwrap();
    }
    demo.process.succeeds().await.unwrap();
    assert_eq!(demo.process.lines("  in doubt: ").len(), 4);
    let recoveries = demo.process.lines("  branches committed: ");
    assert_eq!(recoveries, ["0, rolled back: 2", "2, rolled back: 0"]);
    let count = |label| {
        demo.process.lines(&format!("  {label} "))[0]
            .trim()
            .to_owned()
    };
    let counts = ["sent", "stored", "forwarded", "lost", "duplicated"].map(count);
    assert_eq!(counts, ["3000", "3000", "3000", "0", "0"]);
    assert!(demo.is_tidy());
}

#[tokio::test]
async fn it_cleans_up_on_ctrl_c() {
    let mut demo = Demo::start();
    let ports = demo.ports().await;
    demo.process.signal(Signal::SIGINT);
    assert_eq!(demo.process.exit_code().await.unwrap(), Some(130));
    assert!(demo.is_tidy() && none_listens(&ports));
}

#[tokio::test]
async fn its_servers_do_not_outlive_a_sigkill() {
    let mut demo = Demo::start();
    let ports = demo.ports().await;
    demo.process.kill().await.unwrap();
    eventually("the clean-up", async || {
        demo.is_tidy() && none_listens(&ports)
    })
    .await;
}
