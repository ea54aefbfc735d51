//! Debuggers and Ctrl-C, on a real terminal.

use std::os::unix::process::CommandExt;

use super::*;
use crate::puppet::{compile, repository};

/// A tmux server of Alice's, with a shell in one window.
struct Terminal<'a>(&'a Host);

impl<'a> Terminal<'a> {
    fn open(host: &'a Host) -> Self {
        let terminal = Self(host);
        (terminal.tmux(&["new-session", "-d", "-x", "200", "-y", "200", "sh"])).succeeds();
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> Output {
        let mut tmux = Command::new("tmux");
        log_in(self.0, &mut tmux).uid(ALICE.uid).gid(ALICE.uid);
        tmux.args(["-f", "/dev/null", "-S", "tmux"]).args(arguments);
        tmux.output().unwrap()
    }

    fn screen(&self) -> String {
        let screen = self.tmux(&["capture-pane", "-p", "-J"]).stdout;
        String::from_utf8_lossy(&screen).into_owned()
    }

    /// Does `action`, and waits for `expected` to appear once more.
    #[track_caller]
    fn shows<T>(&self, expected: &str, action: impl FnOnce() -> T) -> T {
        let before = self.screen().matches(expected).count();
        let result = action();
        wait_until(expected, || {
            self.screen().matches(expected).count() > before
        });
        result
    }

    #[track_caller]
    fn after(&self, keys: &str, expected: &str) {
        self.shows(expected, || {
            self.tmux(&["send-keys", "-l", keys]).succeeds()
        });
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the screen:\n{}", self.screen().trim_end());
        }
        self.tmux(&["kill-server"]);
    }
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn breakpoint_has_the_terminal_and_ctrl_c_ends_all() {
    let host = bare_host();
    host.python();
    let stopping = GREET.replace("        tx.reply", "        breakpoint()\n        tx.reply");
    save(&host, "tp.py", &stopping);
    let terminal = Terminal::open(&host);
    terminal.after("multitrans dev -- python tp.py\n", "call TP");
    let caller = terminal.shows("(Pdb)", || start_call(&host, "TP", "a"));
    terminal.after("p request * 3\n", "b'aaa'");
    terminal.after("\x03", "KeyboardInterrupt");
    terminal.after("request = b'changed'\n", "(Pdb)");
    terminal.after("continue\n", "continue");
    assert_eq!(caller.wait_with_output().unwrap().succeeds(), "one changed");

    // A save ends a process that is stopped at a breakpoint.
    let caller = terminal.shows("(Pdb)", || start_call(&host, "TP", "b"));
    terminal.shows("or for Enter", || save(&host, "tp.py", "def ("));
    caller.wait_with_output().unwrap().fails_with(86);
    terminal.after("\n", "or for Enter");
    terminal.shows("restarting", || save(&host, "tp.py", GREET));
    wait_until("the repair", || call(&host, "TP", "c").stdout == b"one c");

    terminal.after("\x03", "KeyboardInterrupt");
    wait_until("its end", || {
        call(&host, "TP", "d").status.code() == Some(80)
    });
    terminal.after("echo status=$?\n", "status=0");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn gdb_stops_and_reruns_a_diverted_tp_past_every_time_limit() {
    let host = bare_host();
    host.install("libcpic.so");
    compile(
        &repository("examples/cpic/wordcount.c"),
        &host.path("bin/wordcount"),
    );
    host.configure("[class.default]\nqueue_timeout = '1s'");
    let limits = "[limits]\nconversation_timeout = '1s'\nstart_timeout = '1s'";
    host.open_profile("WC", "per-user", &["probe"], limits);
    let _scheduler = host.serve();
    save(&host, "text", "two words\n");
    let terminal = Terminal::open(&host);
    let socket = host.socket();
    let command =
        format!("multitrans --socket {socket:?} dev --divert WC gdb -q -nx ../../bin/wordcount\n");
    terminal.after(&command, "(gdb)");
    terminal.after("break count\n", "Breakpoint 1 at");
    for _ in 0..2 {
        let caller = host.start_call(ALICE, "WC", "text");
        terminal.after("run\n", "in count ()");
        wait_until("the limits to pass", || {
            let conversations = host.status().conversations;
            conversations
                .iter()
                .any(|it| it.tp == "WC (dev)" && it.elapsed.as_millis() > 1500)
        });
        terminal.after("continue\n", "Continuing");
        assert_eq!(
            caller.wait_with_output().unwrap().succeeds(),
            "1 lines, 2 words\n"
        );
        terminal.after("\x03", "SIGINT");
        terminal.after("kill\n", "(y or n)");
        terminal.after("y\n", "killed]");
    }
    terminal.after("quit\n", "quit");
    wait_until("the installed program", || {
        host.call(ALICE, "WC", "say installed").stdout == b"installed"
    });
}
