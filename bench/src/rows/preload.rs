//! Shells that are forked from a template, against shells that each run their own start-up.

use anyhow::{Result, ensure};
use multitrans_operator_protocol::ShellState;

use super::Row;
use super::languages::{PYTHON, unpack_wheel};
use crate::compare::{Bound, Comparison, Finding, Series, Side, compare};
use crate::load::{Calls, Load, Service};
use crate::ours::{Scheduler, TP, echo, profile};
use crate::peers::{Itk, best_placed};
use crate::resources::{machine_memory, memory};
use crate::server::wait_until;
use crate::testbed::{self, Skipped, Testbed};

const USERS: usize = 30;
/// Each user makes this many calls before memory is measured, since a call copies shared pages.
const CALLS_EACH: u64 = 200;
const CROWD: usize = 1000;

pub const DJANGO: Row = Row {
    name: "preload-django",
    case: "A new user's first request to Django, `per-user` with `preload`",
    run: |testbed| new_users(testbed, "django", 30.0, 5.0),
};

pub const PANDAS: Row = Row {
    name: "preload-pandas",
    case: "The same, for pandas with a 200 MB table",
    run: |testbed| {
        let has_room = machine_memory("MemAvailable")? > (USERS * (260 << 10)) as f64;
        ensure!(has_room, Skipped("needs 8 GB of free memory".into()));
        new_users(testbed, "pandas", 100.0, 15.0)
    },
};

pub const AT_ONCE: Row = Row {
    name: "preload-crowd",
    case: "1,000 users' first requests to Django at once",
    run: |testbed| {
        let load = Load::new(testbed, CROWD, CROWD)?;
        let scheduler = preloaded(testbed, &application(testbed, "django")?)?;
        let mut side = load.on(testbed, &scheduler);
        // A call that fails is an error of the row.
        let sample = side.burst(1)?;
        side.audit()?;
        let served = scheduler.billed()?.len() as f64;
        let all = Some(Bound::AtLeast(CROWD as f64));
        Ok(Finding::default().and("Users served", served, "", all).and(
            "The longest wait",
            sample.longest_us / 1e6,
            " s",
            None,
        ))
    },
};

pub const STANDARD: Row = Row {
    name: "preload-standard",
    case: "`standard` with `preload`, 16 callers, 4 users",
    run: |testbed| {
        let load = Load::new(testbed, 16, 4)?;
        let peer = best_placed(testbed, &load, |placement| {
            Itk::start(testbed, &load, false, placement)
        })?;
        let ours = preloaded(testbed, &echo(testbed, TP, "standard"))?;
        Ok(compare(testbed, load.on(testbed, &ours), load.on(testbed, &peer))?.at_least(1.0))
    },
};

/// Returns once the template is ready.
fn preloaded(testbed: &Testbed, profile: &str) -> Result<Scheduler> {
    let generic_id = &testbed.service.name;
    let profile = format!("{profile}preload = true\ngeneric_id = {generic_id:?}\n");
    let scheduler = Scheduler::start(testbed, "", &[profile])?;
    let is_ready = || {
        let shells = scheduler.status()?.shells;
        Ok(shells.iter().any(|it| it.state == ShellState::Template))
    };
    ensure!(
        wait_until(is_ready)?,
        "no template: {}",
        scheduler.log_tail()
    );
    Ok(scheduler)
}

/// The profile of a `per-user` TP that loads `library`.
fn application(testbed: &Testbed, library: &str) -> Result<String> {
    let installed = format!("/usr/lib/python3/dist-packages/{library}");
    testbed.need(&installed, &format!("python3-{library}"))?;
    let script = unpack_wheel(testbed)?.join("loaded_tp.py");
    testbed::write(&script, include_str!("../../python/loaded_tp.py"))?;
    // An installed package is compiled, and no user could write the files.
    let mut compile = testbed.command(PYTHON);
    compile.args(["-m", "compileall", "-q"]);
    testbed::output(compile.arg(script.with_file_name("multitrans")))?;
    let program = [PYTHON, &script.to_string_lossy(), library];
    Ok(profile(testbed, TP, "per-user", &program))
}

/// Each user is one round: their first call to each side is timed.
fn new_users(testbed: &Testbed, library: &str, sooner: f64, smaller: f64) -> Result<Finding> {
    let (everyone, profile) = (
        Load::new(testbed, USERS, USERS)?,
        application(testbed, library)?,
    );
    let sides = [
        preloaded(testbed, &profile)?.named("`preload`"),
        Scheduler::start(testbed, "", &[profile])?.named("a fresh start for each user"),
    ];
    let mut series = sides.each_ref().map(|side| Series {
        name: side.name(),
        rounds: Vec::new(),
    });
    for (round, caller) in everyone.callers.iter().enumerate() {
        let load = Load {
            users: vec![caller.user.clone()],
            callers: vec![caller.clone()],
        };
        for turn in [round % 2, 1 - round % 2] {
            (series[turn].rounds).push(load.on(testbed, &sides[turn]).burst(1)?);
            load.on(testbed, &sides[turn]).burst(CALLS_EACH)?;
        }
    }
    let users = everyone.users.iter();
    let calls = Calls::from_iter(users.map(|user| (user.name.clone(), 1 + CALLS_EACH)));
    sides.iter().try_for_each(|side| side.audit(&calls))?;
    let mebibytes = |side: &Scheduler| anyhow::Ok(memory(&side.pids(), "Pss")? / 1024.0);
    let (ours, fresh) = (mebibytes(&sides[0])?, mebibytes(&sides[1])?);
    let [preloaded, started] = series;
    let bound = Some(Bound::AtLeast(smaller));
    Ok(Comparison::new(preloaded, started)
        .at_least(sooner)
        .and(
            "30 users' memory with fresh starts, over ours",
            fresh / ours,
            "×",
            bound,
        )
        .and("30 users' memory (PSS)", ours, " MiB", None))
}
