"use strict";
{
  const INTERVAL = 2000;
  const STALE_AFTER = 6000;
  const POINTS = 60;
  const status = document.getElementById("ordoq-status");
  // sessionStorage keeps the samples, so that the page load after an action does not clear the charts.
  let samples = JSON.parse(sessionStorage.getItem("ordoq-samples") || "[]");

  function drawChart(id, values) {
    const figure = document.getElementById(id);
    const peak = Math.max(0, ...values);
    const start = POINTS - values.length;
    const points = values.map((value, i) => `${start + i},${98 - (94 * value) / (peak || 1)}`);
    const formatNumber = (value) => value.toLocaleString(undefined, { maximumFractionDigits: 1 });
    figure.querySelector("b").textContent = formatNumber(values.at(-1) ?? 0);
    figure.querySelector("small").textContent = `peak ${formatNumber(peak)} in the last two minutes`;
    figure.querySelector("polyline").setAttribute("points", points.join(" "));
    figure.querySelector("polygon").setAttribute("points", `${start},100 ${points.join(" ")} 59,100`);
  }

  // Subtract the counters per process, so that a restart causes no dip or spike.
  function computeThroughput(before, after) {
    const ended = Object.entries(after.ended)
      .filter(([pid]) => pid in before.ended)
      .reduce((sum, [pid, count]) => sum + count - before.ended[pid], 0);
    return Math.max(0, (1000 * ended) / Math.max(after.at - before.at, 1));
  }

  function recordSample() {
    const at = Date.now();
    samples.push({ ...JSON.parse(document.getElementById("ordoq-sample").textContent), at });
    samples = samples.filter((sample) => at - sample.at <= POINTS * INTERVAL).slice(-POINTS);
    sessionStorage.setItem("ordoq-samples", JSON.stringify(samples));
    drawChart("ordoq-depth", samples.map((sample) => sample.waiting));
    drawChart("ordoq-throughput", samples.slice(1).map((sample, i) => computeThroughput(samples[i], sample)));
  }

  const getNodeKey = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

  // Patch only the differences, to preserve the focus, text selection and scroll position.
  function morphNode(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    } else if (!old.hasAttribute("data-client-rendered")) {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      morphChildren(old, fresh);
    }
  }

  function morphChildren(old, fresh) {
    const unmatched = [...old.childNodes];
    const pairs = [...fresh.childNodes].map((node) => {
      const index = unmatched.findIndex((candidate) => getNodeKey(candidate) === getNodeKey(node));
      return [index < 0 ? null : unmatched.splice(index, 1)[0], node];
    });
    unmatched.forEach((node) => node.remove());
    let next = old.firstChild;
    for (const [existing, node] of pairs) {
      if (existing) morphNode(existing, node);
      if (existing === next && existing) next = next.nextSibling;
      else old.insertBefore(existing ?? node, next);
    }
  }

  // Matching whitespace nodes would make morphChildren() move elements, which would lose the focus.
  const removeWhitespaceNodes = (root) => {
    const texts = document.createNodeIterator(root, NodeFilter.SHOW_TEXT);
    for (let text; (text = texts.nextNode()); ) if (/^\s*\n\s*$/.test(text.data)) text.remove();
    return root;
  };

  async function refreshStatus() {
    const response = await fetch("?refresh", { redirect: "error", signal: AbortSignal.timeout(STALE_AFTER) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = document.createElement("template");
    fresh.innerHTML = await response.text();
    const before = getButtonUnderPointer();
    morphChildren(removeWhitespaceNodes(status), removeWhitespaceNodes(fresh.content));
    if (getButtonUnderPointer() !== before) movedAt = performance.now();
    recordSample();
  }

  async function pollStatus() {
    if (!document.hidden) await refreshStatus().then(() => (refreshedAt = Date.now()), () => {});
    updateStaleWarning();
    setTimeout(pollStatus, INTERVAL);
  }

  function updateStaleWarning() {
    document.getElementById("ordoq-stale").hidden = Date.now() - refreshedAt < STALE_AFTER;
  }

  // Ignore a click on a button that has just appeared under the pointer, either after a refresh or
  // because the first click of a double click loaded a new page.
  let pointer = [-1, -1];
  let movedAt = -Infinity;
  const getButtonUnderPointer = () => document.elementFromPoint(...pointer)?.closest("button");
  addEventListener("pointermove", (event) => (pointer = [event.clientX, event.clientY]));
  addEventListener("click", (event) => {
    const isAccidental = event.detail > 1 || (event.detail && performance.now() - movedAt < 500);
    if (isAccidental && event.target.closest(".ordoq button")) event.preventDefault();
  });

  let refreshedAt = Date.now();
  if (status) {
    recordSample();
    setTimeout(pollStatus, INTERVAL);
    setInterval(updateStaleWarning, 1000);
  }
}
