// Zooms an image and edits labelled boxes on it, by touch or mouse. Coordinates are image pixels.

const ZOOM_STEP = 2;
const MAX_MAGNIFICATION = 8; // Screen pixels per image pixel.
const MIN_DRAG_PX = 6;
const HANDLE_RADIUS_PX = 11;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

function createSvgElement(name, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

export class BoxEditor {
  #svg; #width; #height; #center; #onChange; #maxBoxes;
  #zoom = 1;
  #drag = null;
  #hasPanned = false;
  boxes;
  selected = null;
  isPanning = false;

  // `boxes` are {label, box: [x, y, width, height], hint}. `onChange` is called after each redraw.
  constructor(svg, width, height, boxes, maxBoxes, onChange) {
    [this.#svg, this.#width, this.#height] = [svg, width, height];
    [this.#maxBoxes, this.#onChange] = [maxBoxes, onChange];
    this.#center = [width / 2, height / 2];
    this.boxes = boxes.map((item) => {
      const [x, y, boxWidth, boxHeight] = item.box;
      return { ...item, box: this.#createBox([x, y], [x + boxWidth, y + boxHeight]) };
    });
    svg.addEventListener("pointerdown", (event) => this.#startDrag(event));
    svg.addEventListener("pointermove", (event) => this.#continueDrag(event));
    svg.addEventListener("lostpointercapture", () => (this.#drag = null));
    svg.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-event.deltaY / 400), this.#toImagePoint(event));
    });
    new ResizeObserver(() => this.render()).observe(svg);
  }

  get magnification() {
    const { width, height } = this.#svg.getBoundingClientRect();
    return this.#zoom * Math.min(width / this.#width, height / this.#height);
  }

  // Keeps the point `anchor` fixed. Without one, zooming in centres on the selected or first box.
  zoomBy(factor, anchor) {
    const maxZoom = Math.max(4, (MAX_MAGNIFICATION * this.#zoom) / this.magnification);
    const zoom = clamp(this.#zoom * factor, 1, maxZoom);
    const box = (this.selected ?? (this.#hasPanned ? null : this.boxes[0]))?.box;
    if (anchor) {
      this.#center = anchor.map((a, axis) => a + ((this.#center[axis] - a) * this.#zoom) / zoom);
    } else if (box && factor > 1) {
      this.#center = [box[0] + box[2] / 2, box[1] + box[3] / 2];
    }
    this.#zoom = zoom;
    this.render();
  }

  zoomIn() { this.zoomBy(ZOOM_STEP); }

  zoomOut() { this.zoomBy(1 / ZOOM_STEP); }

  deleteSelected() {
    this.boxes = this.boxes.filter((item) => item !== this.selected);
    this.selected = null;
    this.render();
  }

  render() {
    const scale = this.magnification;
    if (!scale) return;
    const { width, height } = this.#svg.getBoundingClientRect();
    const viewSize = [width / scale, height / scale];
    this.#center = [this.#width, this.#height].map((side, axis) => {
      const margin = Math.min(viewSize[axis], side) / 2;
      return clamp(this.#center[axis], margin, side - margin);
    });
    const origin = this.#center.map((value, axis) => value - viewSize[axis] / 2);
    this.#svg.setAttribute("viewBox", [...origin, ...viewSize].join(" "));
    this.#svg.querySelector("g").replaceChildren(...this.boxes.flatMap((item) => this.#drawBox(item, scale)));
    this.#onChange(this);
  }

  #drawBox(item, scale) {
    const [x, y, width, height] = item.box;
    const style = item === this.selected ? "selected" : item.hint ? "hint" : "";
    const elements = [
      createSvgElement("rect", { x, y, width, height, class: style }),
      createSvgElement("text", { x, y: y - 5 / scale, "font-size": 16 / scale }, item.label),
    ];
    if (item === this.selected) {
      const [cx, cy] = this.#getHandle(item, scale);
      elements.push(createSvgElement("circle", { cx, cy, r: HANDLE_RADIUS_PX / scale }));
    }
    return elements;
  }

  // The handle lies outside the corner, so that a small box can still be moved.
  #getHandle({ box: [x, y, width, height] }, scale) {
    const offset = (0.7 * HANDLE_RADIUS_PX) / scale;
    return [x + width + offset, y + height + offset];
  }

  #toImagePoint(event) {
    const matrix = this.#svg.getScreenCTM().inverse();
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(matrix);
    return [x, y];
  }

  #createBox([x0, y0], [x1, y1]) {
    const left = clamp(Math.round(Math.min(x0, x1)), 0, this.#width - 1);
    const top = clamp(Math.round(Math.min(y0, y1)), 0, this.#height - 1);
    const right = clamp(Math.round(Math.max(x0, x1)), left + 1, this.#width);
    const bottom = clamp(Math.round(Math.max(y0, y1)), top + 1, this.#height);
    return [left, top, right - left, bottom - top];
  }

  // Returns the smallest box near the point. A hint is hit only at its outline, so that defects can
  // be drawn inside it.
  #findBox([px, py], margin) {
    const contains = ([x, y, width, height], pad) =>
      px >= x - pad && px <= x + width + pad && py >= y - pad && py <= y + height + pad;
    return this.boxes
      .filter(({ box, hint }) => contains(box, margin) && !(hint && contains(box, -margin)))
      .sort((a, b) => a.box[2] * a.box[3] - b.box[2] * b.box[3])[0];
  }

  #startDrag(event) {
    if (!event.isPrimary) return;
    this.#svg.setPointerCapture(event.pointerId);
    const [start, scale] = [this.#toImagePoint(event), this.magnification];
    const handle = this.selected && this.#getHandle(this.selected, scale);
    let mode = "pan";
    if (!this.isPanning && event.button === 0) {
      const distance = handle ? Math.hypot(handle[0] - start[0], handle[1] - start[1]) : Infinity;
      if (distance * scale < 1.5 * HANDLE_RADIUS_PX) {
        mode = "resize";
      } else {
        this.selected = this.#findBox(start, MIN_DRAG_PX / scale) ?? null;
        if (this.selected) this.selected.hint = false;
        mode = this.selected ? "move" : "draw";
      }
    }
    this.#drag = { mode, start, startBox: this.selected?.box, hasMoved: false };
    this.render();
  }

  #continueDrag(event) {
    const drag = this.#drag;
    if (!drag || !event.isPrimary) return;
    const point = this.#toImagePoint(event);
    const [dx, dy] = point.map((value, axis) => value - drag.start[axis]);
    drag.hasMoved ||= Math.hypot(dx, dy) * this.magnification >= MIN_DRAG_PX;
    if (!drag.hasMoved) return;
    const [x, y, width, height] = drag.startBox ?? [];
    if (drag.mode === "pan") {
      this.#center = [this.#center[0] - dx, this.#center[1] - dy];
      this.#hasPanned = true;
    } else if (drag.mode === "move") {
      const left = clamp(Math.round(x + dx), 0, this.#width - width);
      this.selected.box = [left, clamp(Math.round(y + dy), 0, this.#height - height), width, height];
    } else if (drag.mode === "resize") {
      this.selected.box = this.#createBox([x, y], [x + width + dx, y + height + dy]);
    } else if (this.selected || this.boxes.length < this.#maxBoxes) {
      if (!this.selected) this.boxes.push((this.selected = { label: "", hint: false }));
      this.selected.box = this.#createBox(drag.start, point);
    }
    this.render();
  }
}
