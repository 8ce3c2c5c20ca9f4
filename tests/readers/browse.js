// Opens a page in headless Chromium, runs a script against it, and prints what that returns as JSON.
// Usage: node browse.js PAGE SCRIPT. The script is the body of an async function of `page` and `text`.
// An error, a dialog or a request of the page's is a failure. With SCREENSHOT set, a picture goes there.
const { chromium } = require("playwright-core");
const { pathToFileURL } = require("node:url");

const [file, script] = process.argv.slice(2);

async function main() {
  const browser = await chromium.launch({ executablePath: "/usr/bin/chromium", args: ["--host-resolver-rules=MAP * ~NOTFOUND"] });
  try {
    const page = await browser.newPage({ viewport: { width: 1400, height: 900 }, offline: true });
    const [url, faults] = [pathToFileURL(file).href, []];
    page.setDefaultTimeout(120_000);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => faults.push(message.text()));
    page.on("request", (request) => request.url() !== url && faults.push(request.url()));
    page.on("dialog", (dialog) => (dialog.type() === "prompt" ? dialog.accept(process.env.ANSWER) : faults.push("dialog") && dialog.dismiss()));
    await page.goto(url);
    const text = (selector) => page.locator(selector).allInnerTexts();
    const result = await new main.constructor("page", "text", script)(page, text);
    if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT, fullPage: file.endsWith(".html") });
    if (faults.length > 0) throw new Error(faults.join("\n"));
    console.log(JSON.stringify(result ?? null));
  } finally {
    await browser.close();
  }
}

main();
