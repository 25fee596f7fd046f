// The download's number format: the last choice in this browser, or else its language's.

const select = document.getElementById("decimal");
const localeFormat = (1.5).toLocaleString(navigator.language).includes(",") ? "comma" : "point";
select.value = localStorage.getItem("decimal") ?? localeFormat;
select.addEventListener("change", () => localStorage.setItem("decimal", select.value));
