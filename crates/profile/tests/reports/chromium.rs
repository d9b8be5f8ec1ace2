//! Headless Chromium, driven by its DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;
use zellige_profile::{Format, Profile};

use crate::written;

/// Chromium wants the pipe at descriptors 3 and 4, which a shell can arrange without `unsafe`.
const LAUNCH: &str = r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null"#;
/// The last flag keeps frames in the tab's process, where one session reaches them.
const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --disable-quic \
                     --no-first-run --disable-background-networking --disable-component-update --disable-sync \
                     --disable-features=IsolateSandboxedIframes";
const WINDOW_HEIGHT: u32 = 800;
pub const POLL: Duration = Duration::from_millis(100);
const MOST_TABS: usize = 50;
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The size and the colour scheme of a window.
#[derive(Clone, Copy, Debug)]
pub struct Look {
    pub width: u32,
    pub scheme: &'static str,
}

pub const LOOKS: [Look; 4] = [
    Look {
        width: 400,
        scheme: "light",
    },
    Look {
        width: 400,
        scheme: "dark",
    },
    Look {
        width: 1400,
        scheme: "light",
    },
    Look {
        width: 1400,
        scheme: "dark",
    },
];

/// A place in an element, as shares of its width and height.
pub type Place = [f64; 2];

/// Runs a check on a fresh page of the profile in each look. The page must stay quiet.
pub fn in_every_look(profile: &Profile, check: impl Fn(&mut Browser)) {
    document_in_every_look(&written(profile, Format::Page), check);
}

pub fn document_in_every_look(html: &str, check: impl Fn(&mut Browser)) {
    let mut browser = Browser::start();
    let file = browser.folder.path().join("profile.html");
    std::fs::write(&file, html).unwrap();
    for look in LOOKS {
        println!("{look:?}");
        browser.look(look);
        browser.load(&format!("file://{}", file.display()));
        check(&mut browser);
        browser.assert_quiet();
    }
}

pub struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    /// The frame that expressions and input go to, unless that is the document itself.
    frame: Option<Frame>,
    events: Vec<Value>,
    folder: TempDir,
}

struct Frame {
    context: Value,
    corner: [f64; 2],
}

impl Browser {
    fn open_tab(&mut self) {
        let tab = self.send("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let attached = self.send("Target.attachToTarget", json!({ "targetId": tab, "flatten": true }));
        self.session = Some(attached["sessionId"].clone());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            self.send(&format!("{domain}.enable"), json!({}));
        }
    }

    pub fn look(&mut self, Look { width, scheme }: Look) {
        let metrics = json!({ "width": width, "height": WINDOW_HEIGHT, "deviceScaleFactor": 1, "mobile": false });
        self.send("Emulation.setDeviceMetricsOverride", metrics);
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.send("Emulation.setEmulatedMedia", json!({ "features": features }));
    }

    pub fn load(&mut self, url: &str) {
        self.frame = None;
        self.events.clear();
        self.send("Page.navigate", json!({ "url": url }));
        while self.events_of("Page.loadEventFired").is_empty() {
            self.events.push(self.receive());
        }
    }

    /// Scrolls the document's `nth` frame into view, and acts within it.
    pub fn within_frame<T>(&mut self, nth: usize, act: impl FnOnce(&mut Self) -> T) -> T {
        self.within(&format!("iframe:nth-of-type({})", nth + 1), act)
    }

    /// Scrolls the frame that a selector matches into view, and acts within it.
    pub fn within<T>(&mut self, selector: &str, act: impl FnOnce(&mut Self) -> T) -> T {
        let corner = self.point(selector, [0.0; 2]);
        let element = json!({ "expression": format!("document.querySelector({selector:?})") });
        let object = self.send("Runtime.evaluate", element)["result"]["objectId"].take();
        let id = self.send("DOM.describeNode", json!({ "objectId": object }))["node"]["frameId"].take();
        let context = self.send("Page.createIsolatedWorld", json!({ "frameId": id }))["executionContextId"].take();
        self.frame = Some(Frame { context, corner });
        let result = act(self);
        self.frame = None;
        result
    }

    /// Acts on the document around the current frame.
    pub fn outside<T>(&mut self, act: impl FnOnce(&mut Self) -> T) -> T {
        let frame = self.frame.take();
        let result = act(self);
        self.frame = frame;
        result
    }

    /// A browser with one empty tab.
    pub fn start() -> Self {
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
        let mut browser = Self {
            process,
            messages,
            session: None,
            frame: None,
            events: Vec::new(),
            folder,
        };
        browser.open_tab();
        browser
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
        let deadline = Instant::now() + PATIENCE;
        loop {
            // A live page sends events for ever, whether or not the answer comes.
            assert!(Instant::now() < deadline, "no answer to {command}");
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
        let drawn = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))";
        let when_drawn = format!("{drawn}.then(() => {expression})");
        let mut params = json!({ "expression": when_drawn, "awaitPromise": true, "returnByValue": true });
        if let Some(frame) = &self.frame {
            params["contextId"] = frame.context.clone();
        }
        let mut reply = self.send("Runtime.evaluate", params);
        assert!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        reply["result"]["value"].take()
    }

    /// Waits until an expression is true.
    #[track_caller]
    pub fn wait_for(&mut self, expression: &str) {
        let deadline = Instant::now() + PATIENCE;
        while self.evaluate(expression) != true {
            assert!(
                Instant::now() < deadline,
                "{expression} is not true of {:?}",
                self.text("body")
            );
            std::thread::sleep(POLL);
        }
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

    /// Whether all of an element is within the window.
    pub fn is_in_view(&mut self, selector: &str) -> bool {
        let bounds = format!("document.querySelector({selector:?}).getBoundingClientRect()");
        self.evaluate(&format!("{bounds}.top >= 0 && {bounds}.bottom <= innerHeight")) == true
    }

    /// Scrolls to an element, and gives the window's coordinates of a place in it.
    fn point(&mut self, selector: &str, [across, down]: Place) -> [f64; 2] {
        let bounds = format!("document.querySelector({selector:?}).getBoundingClientRect()");
        let centre = format!("scrollBy(0, ({bounds}.top + {bounds}.bottom - innerHeight) / 2)");
        let bounds = self.evaluate(&format!("({centre}, {bounds}.toJSON())"));
        let side = |name: &str| bounds[name].as_f64().unwrap();
        let [left, top] = self.frame.as_ref().map_or([0.0; 2], |frame| frame.corner);
        [
            left + side("x") + across * side("width"),
            top + side("y") + down * side("height"),
        ]
    }

    pub fn mouse(&mut self, selector: &str, place: Place, event: Value) {
        let point = self.point(selector, place);
        self.mouse_at(point, event);
    }

    fn mouse_at(&mut self, [x, y]: [f64; 2], mut event: Value) {
        event["x"] = json!(x);
        event["y"] = json!(y);
        self.send("Input.dispatchMouseEvent", event);
    }

    pub fn drag(&mut self, selector: &str, from: Place, to: Place) {
        let [from, to] = [from, to].map(|place| self.point(selector, place));
        for (kind, point) in [("mousePressed", from), ("mouseMoved", to), ("mouseReleased", to)] {
            self.mouse_at(point, json!({ "type": kind, "button": "left", "clickCount": 1 }));
        }
    }

    pub fn click(&mut self, selector: &str) {
        self.drag(selector, [0.5; 2], [0.5; 2]);
    }

    /// Puts a finger on each first place, moves it to the second, and lifts them all.
    pub fn touch(&mut self, selector: &str, fingers: &[[Place; 2]]) {
        for (kind, end) in [("touchStart", 0), ("touchMove", 1)] {
            let points = fingers.iter().map(|finger| self.point(selector, finger[end]));
            let points: Vec<_> = points.map(|[x, y]| json!({ "x": x, "y": y })).collect();
            self.send(
                "Input.dispatchTouchEvent",
                json!({ "type": kind, "touchPoints": points }),
            );
        }
        self.send(
            "Input.dispatchTouchEvent",
            json!({ "type": "touchEnd", "touchPoints": [] }),
        );
    }

    pub fn tap(&mut self, selector: &str, place: Place) {
        self.touch(selector, &[[place; 2]]);
    }

    /// Presses keys, which are named as in `KeyboardEvent.key`, with spaces between them.
    pub fn press(&mut self, keys: &str) {
        for key in keys.split(' ') {
            for kind in ["keyDown", "keyUp"] {
                self.send("Input.dispatchKeyEvent", json!({ "type": kind, "key": key }));
            }
        }
    }

    /// Presses Tab until an element has the keyboard.
    pub fn tab_to(&mut self, selector: &str) {
        let has_focus = format!("document.activeElement.matches({selector:?})");
        let is_reached = (0..MOST_TABS).any(|_| {
            self.press("Tab");
            self.evaluate(&has_focus) == true
        });
        assert!(is_reached, "Tab does not reach {selector}");
    }

    pub fn type_into(&mut self, selector: &str, text: &str) {
        self.click(selector);
        self.send("Input.insertText", json!({ "text": text }));
    }

    /// The tooltip at a place in an element.
    pub fn hover(&mut self, selector: &str, place: Place) -> String {
        self.mouse(selector, place, json!({ "type": "mouseMoved" }));
        self.text("#tooltip:not([hidden])")
    }

    /// Asserts that the page logged nothing, threw nothing, and requested only itself.
    fn assert_quiet(&mut self) {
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
