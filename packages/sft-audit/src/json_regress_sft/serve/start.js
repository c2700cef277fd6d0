// The start page: a file or an example goes to the server, which answers with the address of its audit.
const picker = document.querySelector("input[type=file]");
const dropZone = picker.parentElement;
const roleBoxes = [...document.querySelectorAll("input[name=role]")];

async function audit(path, query, body) {
  say(`Auditing ${query.name}…`);
  const answer = await ask(path, query, { method: "POST", body });
  if (!answer) return;
  say("");
  location.assign(answer.page);
}

function upload(files) {
  if (files.length !== 1) return say("Give one file at a time.", "bad");
  const roles = roleBoxes.filter((box) => box.checked).map((box) => box.value).join(",");
  // A byte past the limit is enough for the server to refuse, and a huge file need not be read.
  audit("upload", { name: files[0].name, roles }, files[0].slice(0, Number(picker.dataset.most) + 1));
}

picker.onchange = () => {
  upload([...picker.files]);
  // The same file can then be picked again, once it is mended.
  picker.value = "";
};
for (const box of roleBoxes) {
  // "all" stands alone.
  box.onchange = () => {
    for (const other of roleBoxes) if ((other.value === "all") !== (box.value === "all")) other.checked = false;
  };
}
for (const button of document.querySelectorAll("[data-example]")) {
  button.onclick = () => audit("example", { name: button.dataset.example });
}
document.ondragover = (event) => {
  event.preventDefault();
  dropZone.classList.add("over");
};
document.ondragleave = () => dropZone.classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  dropZone.classList.remove("over");
  upload([...event.dataTransfer.files]);
};
