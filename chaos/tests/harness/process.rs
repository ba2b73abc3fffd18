use std::collections::HashSet;

use handfast_chaos::servers::process::{Port, Process};
use nix::sys::signal::kill;
use nix::unistd::Pid;

#[test]
fn reserved_ports_differ() {
    // Enough that random picks alone would collide.
    let ports: Vec<_> = (0..500).map(|_| Port::reserve().unwrap()).collect();
    let numbers: HashSet<_> = ports.iter().map(Port::number).collect();
    assert_eq!(numbers.len(), ports.len());
}

#[tokio::test]
async fn dropping_ends_the_server_and_removes_its_folder() {
    let process = Process::new("sleeper").unwrap();
    let mut sleeper = process.command("sh");
    sleeper.args(["-c", "echo $$ $(id -u); exec sleep 600"]);
    let ready = || async { process.log().ends_with('\n') };
    process.start(&mut sleeper, ready).await.unwrap();
    let (log, folder) = (process.log(), process.folder().to_owned());
    let (pid, user) = log.trim().split_once(' ').unwrap();
    assert_ne!(user, "0");

    drop(process);
    assert!(kill(Pid::from_raw(pid.parse().unwrap()), None).is_err());
    assert!(!folder.exists());
}
