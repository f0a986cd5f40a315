//! `subagent stress`: the test kit's random driver.

use std::{
    fmt::Display,
    fs,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use subagent::testkit::{Clock, Stress};

use crate::{cli::StressArgs, show};

pub fn main(args: &StressArgs) -> anyhow::Result<ExitCode> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let clock = match args.clock.as_deref() {
        Some("paused") => Clock::Paused,
        Some(_) => Clock::Real,
        None => Clock::Both,
    };
    // The exit status is the test's, whatever becomes of stdout.
    let print = |line: &dyn Display| drop(show::print(line));
    print(&format_args!("seed {seed}"));
    // Only a whole process can tell whether a file or socket was left open.
    let descriptors = || fs::read_dir("/dev/fd").map(Iterator::count);
    let before = descriptors()?;
    let stress = Stress::new()
        .seed(seed)
        .scenarios(args.scenarios)
        .clock(clock);
    let report = stress.threads(thread::available_parallelism()?.get()).run();
    // A thread that looks for the last killed processes may still be reading `/proc`.
    let began = Instant::now();
    while descriptors()? > before && began.elapsed() < Duration::from_secs(5) {
        thread::sleep(Duration::from_millis(10));
    }
    let leaked = descriptors()?.saturating_sub(before);

    if let Some(violation) = report.violations.first() {
        let clock = args
            .clock
            .as_ref()
            .map(|clock| format!(" --clock {clock}"))
            .unwrap_or_default();
        print(&format_args!(
            "to replay: subagent stress --seed {} --scenarios 1{clock}",
            violation.seed
        ));
    }
    if leaked > 0 {
        print(&format_args!("{leaked} files or sockets were left open"));
    }
    if clock == Clock::Paused {
        print(&format_args!("digest {:016x}", report.digest));
    }
    print(&report);
    Ok(ExitCode::from(u8::from(
        !report.violations.is_empty() || leaked > 0,
    )))
}
