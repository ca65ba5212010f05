// What Streamlit lacks: links and forms that change the address without a reload, one pointer across
// the time charts, and downloads of tables. The sanitizer drops a script that has a less-than sign.
if (!window.tailgauge) {
  window.tailgauge = true;

  const go = (address, stay) => {
    const url = new URL(address, location.href);
    if (url.href !== location.href) history.pushState(null, "", url);
    dispatchEvent(new PopStateEvent("popstate"));
    for (const menu of document.querySelectorAll(".bar details")) menu.open = false;
    if (!stay) document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
  };

  addEventListener("click", (event) => {
    const link = event.target.closest?.('.tg a[href^="./"]');
    if (link && !(event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
      event.preventDefault();
      go(link.href, "stay" in link.dataset);
    }
    const jump = event.target.closest?.(".tg [data-jump]")?.dataset.jump;
    if (jump) document.querySelector(`[data-section="${jump}"]`)?.scrollIntoView({ behavior: "smooth" });
    const file = event.target.closest?.(".tg button[data-csv]")?.dataset;
    if (file) {
      const bytes = Uint8Array.from(atob(file.csv), (one) => one.charCodeAt(0));
      const href = URL.createObjectURL(new Blob([bytes], { type: "text/csv" }));
      Object.assign(document.createElement("a"), { href, download: file.file }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    }
  });

  const send = (form) => {
    const url = new URL(form.getAttribute("action"), location.href);
    for (const field of form.querySelectorAll("[data-name]")) {
      const value = (field.value === field.defaultValue && field.dataset.unchanged) || field.value.trim();
      if (value) url.searchParams.set(field.dataset.name, value);
      else url.searchParams.delete(field.dataset.name);
    }
    go(url, "stay" in form.dataset);
  };
  addEventListener("submit", (event) => {
    if (event.target.matches(".tg form")) {
      event.preventDefault();
      send(event.target);
    }
  });
  addEventListener("change", (event) => {
    const form = event.target.matches(".tg select") && event.target.form;
    if (form && !form.querySelector("button")) send(form);
  });

  // The last report stays on the page while the next is being made, and must not be taken for it.
  // `report_picker.py` puts the choices that each of its parts was drawn for into that part's class.
  const otherReports = document.head.appendChild(document.createElement("style"));
  const hideOtherReports = () => {
    const query = new URLSearchParams(location.search);
    const choices = ["week", "tenant"].map((name) => query.getAll(name).at(-1) ?? "").join("|");
    const hex = Array.from(new TextEncoder().encode(choices), (byte) => byte.toString(16).padStart(2, "0")).join("");
    otherReports.textContent = `[class*="st-key-report-"]:not([class*="st-key-report-${hex}-"]) { display: none; }`;
  };
  addEventListener("popstate", hideOtherReports);
  hideOtherReports();

  // A refresh replaces the markup, so what was unfolded or scrolled is put back.
  const kept = new Map();
  const keep = ({ target }) => {
    if (target.dataset?.keep) kept.set(location.pathname + target.dataset.keep, [target.open, target.scrollLeft]);
  };
  addEventListener("toggle", keep, true);
  addEventListener("scroll", keep, true);
  const restored = new WeakSet();
  new MutationObserver(() => {
    for (const element of kept.size ? document.querySelectorAll(".tg [data-keep]") : []) {
      const state = kept.get(location.pathname + element.dataset.keep);
      if (state && !restored.has(element)) [element.open, element.scrollLeft] = state;
      restored.add(element);
    }
  }).observe(document.body, { childList: true, subtree: true });

  // A page whose server has gone keeps its last figures, which must not pass for the present.
  const stale = Object.assign(document.createElement("div"), { className: "tg-stale", role: "alert", hidden: true });
  document.body.append(stale);
  let latest = {};
  setInterval(() => {
    const mark = document.querySelector("[data-refreshed]")?.dataset.refreshed;
    if (mark !== latest.mark) latest = { mark, at: Date.now() };
    stale.hidden = !mark || 35000 > Date.now() - latest.at;
    stale.textContent = `Not refreshed since ${mark}. What you see may no longer be true.`;
  }, 1000);

  const pointer = Object.assign(document.createElement("div"), { className: "tg-pointer", hidden: true });
  document.body.append(pointer);
  let drag = null;
  const plotAt = (event) => {
    const chart = event.target.closest?.('.st-key-timeline [data-testid="stVegaLiteChart"]');
    const plot = chart?.querySelector(".role-frame > g > .background")?.getBoundingClientRect();
    const inside = plot && event.clientX >= plot.left && plot.right >= event.clientX;
    return inside && event.pointerType === "mouse" ? plot : null;
  };
  addEventListener("pointerdown", (event) => {
    const span = document.querySelector(".st-key-timeline [data-span]")?.dataset.span;
    const plot = span && !event.button && plotAt(event);
    drag = plot ? { plot, span: span.split(" ").map(Number), x: event.clientX } : null;
    if (drag) event.preventDefault();
  });
  const reach = (event) => {
    const x = drag ? Math.min(Math.max(event.clientX, drag.plot.left), drag.plot.right) : event.clientX;
    return [Math.min(x, drag?.x ?? x), Math.max(x, drag?.x ?? x)];
  };
  addEventListener("pointermove", (event) => {
    const charts = document.querySelector(".st-key-timeline")?.getBoundingClientRect();
    pointer.hidden = !(charts && (drag || plotAt(event)));
    if (pointer.hidden) return;
    const [left, right] = reach(event);
    pointer.style.cssText = `left:${left}px;width:${right - left}px;top:${charts.top}px;height:${charts.height}px`;
  });
  addEventListener("pointerup", (event) => {
    const [left, right] = reach(event);
    if (drag && right - left > 8) {
      const { plot, span } = drag;
      const seconds = (x) => (span[0] + ((x - plot.left) / plot.width) * (span[1] - span[0])) / 1000;
      const written = (at) => new Date(at * 1000).toISOString().replace(".000", "");
      const url = new URL(location.href);
      url.searchParams.delete("last");
      url.searchParams.set("from", written(Math.floor(seconds(left))));
      url.searchParams.set("to", written(Math.ceil(seconds(right))));
      go(url, true);
    }
    [drag, pointer.hidden] = [null, true];
  });
}
