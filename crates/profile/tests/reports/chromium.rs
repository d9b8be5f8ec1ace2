//! Headless Chromium, driven by its DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use zellige_profile::Profile;

/// Chromium wants the pipe at descriptors 3 and 4, which a shell can arrange without `unsafe`.
const LAUNCH: &str = r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null"#;
const FLAGS: &str = "--headless --remote-debugging-pipe --window-size=1280,900 --disable-gpu --disable-quic \
                     --no-first-run --disable-background-networking --disable-component-update --disable-sync";
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    events: Vec<Value>,
    folder: TempDir,
}

impl Browser {
    /// Opens the page of a profile from a file.
    pub fn showing(profile: &Profile) -> Self {
        let mut browser = Self::start();
        let page = browser.folder.path().join("profile.html");
        profile.save(&page).unwrap();
        let tab = browser.send("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let attached = browser.send("Target.attachToTarget", json!({ "targetId": tab, "flatten": true }));
        browser.session = Some(attached["sessionId"].clone());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.send(&format!("{domain}.enable"), json!({}));
        }
        browser.send("Page.navigate", json!({ "url": format!("file://{}", page.display()) }));
        while browser.events_of("Page.loadEventFired").is_empty() {
            browser.events.push(browser.receive());
        }
        browser
    }

    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        let mut process = Command::new("sh")
            .args(["-c", LAUNCH, "sh"])
            .args(FLAGS.split_whitespace().chain(is_root.then_some("--no-sandbox")))
            .arg(format!("--user-data-dir={}", folder.path().join("user").display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (pipe, (sender, messages)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            pipe.split(0)
                .try_for_each(|message| sender.send(serde_json::from_slice(&message.ok()?).ok()?).ok())
        });
        Self {
            process,
            messages,
            session: None,
            events: Vec::new(),
            folder,
        }
    }

    fn receive(&self) -> Value {
        self.messages
            .recv_timeout(PATIENCE)
            .expect("chromium must be on PATH, and answer")
    }

    pub fn send(&mut self, method: &str, params: Value) -> Value {
        let mut command = json!({ "id": 1, "method": method, "params": params });
        self.session
            .iter()
            .for_each(|session| command["sessionId"] = session.clone());
        write!(self.process.stdin.as_ref().unwrap(), "{command}\0").expect("chromium must be on PATH, and start");
        loop {
            let mut message = self.receive();
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{command}: {message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    fn events_of(&self, method: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["method"] == method).collect()
    }

    /// The value of an expression, once the page has been drawn.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let drawn = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))";
        let when_drawn = format!("{drawn}.then(() => {expression})");
        let params = json!({ "expression": when_drawn, "awaitPromise": true, "returnByValue": true });
        let mut reply = self.send("Runtime.evaluate", params);
        assert!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        reply["result"]["value"].take()
    }

    /// The text that each match shows.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let texts = self.evaluate(&format!(
            "[...document.querySelectorAll({selector:?})].map((match) => match.innerText)"
        ));
        serde_json::from_value(texts).unwrap()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).concat()
    }

    /// The pixels of a section's canvas.
    pub fn picture(&mut self, section: &str) -> Value {
        self.evaluate(&format!("document.querySelector('{section} canvas').toDataURL()"))
    }

    /// Sends a mouse event to a place in an element, given as shares of its width and height.
    pub fn mouse(&mut self, selector: &str, [across, down]: [f64; 2], mut event: Value) {
        let element = format!("document.querySelector({selector:?})");
        let bounds = self.evaluate(&format!(
            "({element}.scrollIntoView({{ block: 'center' }}), {element}.getBoundingClientRect().toJSON())"
        ));
        let side = |name: &str| bounds[name].as_f64().unwrap();
        (event["x"], event["y"]) = (
            json!(side("x") + across * side("width")),
            json!(side("y") + down * side("height")),
        );
        self.send("Input.dispatchMouseEvent", event);
    }

    pub fn drag(&mut self, selector: &str, from: [f64; 2], to: [f64; 2]) {
        for (kind, place) in [("mousePressed", from), ("mouseMoved", to), ("mouseReleased", to)] {
            self.mouse(
                selector,
                place,
                json!({ "type": kind, "button": "left", "clickCount": 1 }),
            );
        }
    }

    pub fn click(&mut self, selector: &str) {
        self.drag(selector, [0.5; 2], [0.5; 2]);
    }

    /// The tooltip at a place in an element.
    pub fn hover(&mut self, selector: &str, place: [f64; 2]) -> String {
        self.mouse(selector, place, json!({ "type": "mouseMoved" }));
        self.text("#tooltip:not([hidden])")
    }

    /// Asserts that the page logged nothing, threw nothing, and requested only itself.
    pub fn assert_quiet(&mut self) {
        assert_eq!(self.evaluate("document.readyState"), "complete");
        for complaint in ["Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded"] {
            assert_eq!(self.events_of(complaint), [] as [&Value; 0]);
        }
        assert_eq!(self.events_of("Network.requestWillBeSent").len(), 1);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium quits when its pipe closes. One that hangs is killed.
        self.process.stdin = None;
        while self.messages.recv_timeout(PATIENCE).is_ok() {}
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}
