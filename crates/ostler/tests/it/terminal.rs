//! The program on a real terminal, which `script` provides.

use std::io::Write;
use std::process::{Child, Stdio};

use ostler_testkit::eventually;

use crate::*;

struct Terminal<'a> {
    world: &'a World,
    child: Child,
}

impl<'a> Terminal<'a> {
    fn run(world: &'a World, agent: &str, flags: &str) -> Self {
        Self::of(world, agent, &format!("run 'Fix it' --agent-cmd \"$AGENT\" {flags}"))
    }

    fn of(world: &'a World, agent: &str, arguments: &str) -> Self {
        let line = format!("stty cols 120 rows 40; PAGER=cat exec \"$OSTLER\" {arguments}");
        let mut command = world.command("script");
        command.args(["-qefc", &line, "../screen"]).env("AGENT", agent).env("TERM", "xterm");
        Self { world, child: command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap() }
    }

    fn screen(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.world.root.join("screen")).unwrap_or_default()).into_owned()
    }

    fn answer(&mut self, shown: &str, keys: &str) {
        eventually(shown, || self.screen().contains(shown).then_some(()));
        self.child.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    fn exit(&mut self) -> i32 {
        eventually("the program ends", || self.child.try_wait().unwrap()).code().unwrap()
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn approvals_are_asked_in_place() {
    let world = shop();
    let mut terminal = Terminal::run(&world, &staged(&add_test("half", 50, 500), FIX, APPROVE), "--tier ship");
    terminal.answer("Approve these tests", "d\n");
    terminal.answer("+expect \"half\"", "y\n");
    terminal.answer("Ship this change?", "y\n");
    assert_eq!(terminal.exit(), 0);
    assert!(terminal.screen().contains("ostler land "));
}

#[test]
fn the_status_line_shows_the_step_as_text_and_an_interrupt_halts() {
    let world = shop();
    let mut terminal = Terminal::run(&world, "printf 'reading \\033]0;title\\007the code\\n'; sleep 600", "--quick");
    terminal.answer("$0.00 of $5.00 · reading the code", "\x03");
    assert_eq!(terminal.exit(), 3);
    assert!(terminal.screen().contains("building · ") && !terminal.screen().contains("]0;title"));
    world.ostler(&["show", "--json"]).has("/phase", "halted");
}

#[test]
fn the_board_answers_opens_and_approves() {
    let world = shop();
    let mut terminal = Terminal::of(&world, "", "watch");
    terminal.answer("No agent is at work", "");
    world.start(&format!("{FIX}; \"$OSTLER_BIN\" ask 'Which colour?' >colour"), &["--tier", "ship", "--land"]);
    terminal.answer("input: Which colour?", "r");
    terminal.answer("Your answer:", "grün\n");
    terminal.answer("Ship", "o");
    std::thread::sleep(std::time::Duration::from_millis(700));
    terminal.answer("+grün", "a");
    terminal.answer("Landed", "q");
    assert_eq!((terminal.exit(), &*world.read("colour")), (0, "grün\n"));
}
